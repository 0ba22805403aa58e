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
  bool has_rocwmma = false;  // this build holds the rocWMMA kernels for the target
  bool has_wgmma = false;    // it is sm_90, and this build holds machine code for it
  std::string model;         // the driver's name for it, or "emulator"
  // Internal: the kernels that `python -m hipattn tune` chose. Leave it 0, for the defaults.
  std::array<uint8_t, 32> tuning{};
};

// For plans made without a queue, which then use neither rocWMMA nor wgmma. `name` may carry features, as in
// "gfx90a:sramecc+:xnack-".
Device describe_device(std::string_view name, int compute_units);

const char* name_of(Family family);
const char* name_of(KernelPath path);

}  // namespace hipattn
