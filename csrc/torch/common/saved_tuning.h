// Devices with the choices that `tune` saved. The file is read at a device's first call, and not again.
#pragma once

#include "hipattn/device.h"

namespace hipattn::ops {

// For this thread's emulator. The result lives as long as the process. Warns, once, of a stale or damaged
// file.
const Device& with_saved_tuning(const Device& device);
// The same for the current GPU, `index`, in the time of one load.
const Device& with_saved_tuning(const Device& gpu, int index);

// Has the next calls read the file again.
void forget_saved_tuning();

}  // namespace hipattn::ops
