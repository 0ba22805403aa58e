// What a plan needs to know of a device.
#pragma once

#include <array>
#include <string>
#include <string_view>

#include "hipattn/types.h"

namespace hipattn {

struct Device {
  std::string target;  // "gfx942" or "sm_90", without feature suffixes
  Family family = Family::scalar32;
  int compute_units = 1;
  bool has_rocwmma = false;     // this build holds the rocWMMA kernels for the target
  bool is_specialized = false;  // this build holds kernels for this target alone, beside the portable ones
  std::string model;            // the driver's name for it, or "emulator"
  // Internal: the kernels that `python -m hipattn tune` chose. Leave it 0, for the defaults.
  std::array<uint8_t, 32> tuning{};
};

// For plans made without a queue, which then use neither rocWMMA nor specialized kernels. `name` may carry
// features, as in "gfx90a:sramecc+:xnack-".
Device describe_device(std::string_view name, int compute_units);

const char* name_of(Family family);
const char* name_of(KernelPath path);

}  // namespace hipattn
