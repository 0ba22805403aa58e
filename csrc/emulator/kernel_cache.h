// Compiled kernels on disk.
//
// An entry is a shared library, named by its compilation's key and followed by a checksum. It appears by
// rename, so it is never seen half written, and one that is damaged all the same is compiled again.
#pragma once

#include <memory>
#include <string>

#include "emulator/device/abi.h"
#include "hipattn/emulator.h"

namespace hipattn::emulator {

// Unloads the library when the last copy goes.
using LoadedKernel = std::shared_ptr<const KernelExport>;

// Compiles the kernel unless the cache has it. `options` has its defaults filled in. Throws DeviceError.
LoadedKernel load_kernel(const KernelId& kernel, const std::string& target, const EmulatorOptions& options);

}  // namespace hipattn::emulator
