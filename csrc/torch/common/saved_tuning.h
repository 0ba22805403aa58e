// Devices with the choices that `tune` saved. The file is read at a device's first call, and not again.
#pragma once

#include <optional>

#include "hipattn/device.h"

namespace hipattn::ops {

// `gpu_index` is the current GPU's, or nothing for this thread's emulator. The result lives as long as the
// process. Warns, once, of a stale or damaged file.
const Device& with_saved_tuning(const Device& device, std::optional<int> gpu_index);

// Has the next calls read the file again. Needs the GIL.
void forget_saved_tuning();

}  // namespace hipattn::ops
