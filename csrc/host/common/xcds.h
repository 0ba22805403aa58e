// How many dies (XCDs) take a launch's workgroups in turn. A wrong count costs only speed.
#pragma once

#include "hipattn/device.h"

namespace hipattn::host {

// A GPU or a partition is made of whole dies, so its compute units tell their number. HIP reports it only
// from version 7. An unknown GPU gets its family's most, which also suits every divisor of that.
inline int dies_of(const Device& device) {
  struct Die {
    Family family;
    int compute_units;
  };
  constexpr Die kDies[] = {{Family::cdna3, 38},   // MI300A, MI300X, MI325X
                           {Family::cdna3, 20},   // MI308X
                           {Family::cdna4, 32}};  // MI350X, MI355X
  const int most = die_count(device.family);
  for (const Die& die : kDies) {
    const int dies = device.compute_units / die.compute_units;
    const bool is_whole = dies > 0 && dies * die.compute_units == device.compute_units;
    if (die.family == device.family && is_whole && dies <= most) return dies;
  }
  return most;
}

}  // namespace hipattn::host
