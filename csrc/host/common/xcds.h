// How many XCDs take a launch's workgroups in turn. A wrong count costs only speed.
#pragma once

#include "hipattn/device.h"

namespace hipattn::host {

// A GPU or a partition is made of whole XCDs, so its compute units tell their number. HIP reports it only
// from version 7. An unknown GPU gets its family's most, which also suits every divisor of that.
inline int xcd_count(const Device& device) {
  struct Xcd {
    Family family;
    int compute_units;
  };
  constexpr Xcd kXcds[] = {{Family::cdna3, 38},   // MI300A, MI300X, MI325X
                           {Family::cdna3, 20},   // MI308X
                           {Family::cdna4, 32}};  // MI350X, MI355X
  const int most = max_xcds(device.family);
  for (const Xcd& xcd : kXcds) {
    const int xcds = device.compute_units / xcd.compute_units;
    const bool is_whole = xcds > 0 && xcds * xcd.compute_units == device.compute_units;
    if (xcd.family == device.family && is_whole && xcds <= most) return xcds;
  }
  return most;
}

}  // namespace hipattn::host
