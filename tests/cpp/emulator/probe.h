// What the emulator's own tests share.
#pragma once

#include <doctest/doctest.h>

#include <cstring>
#include <string>

#include "emulator/probes/args.h"
#include "hipattn/emulator.h"
#include "hipattn/error.h"
#include "support/emulator_backend.h"

#define CHECK_DEVICE_ERROR(expression, part) \
  CHECK_THROWS_WITH_AS(expression, doctest::Contains(part), DeviceError)

namespace hipattn::test {

inline int lanes_of(const Queue& queue) { return wave_size(queue.device().family); }

template <class To, class From>
To same_bits(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

}  // namespace hipattn::test
