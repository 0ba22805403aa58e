// Compiled after a kernel's header, with HIPATTN_EMULATED_BODY naming the one body to instantiate.
#pragma once

#include "emulator/device/lane.h"
#include "hip/arch/entry.h"

namespace hipattn::emulator {

using Body = kernels::HIPATTN_EMULATED_BODY;

inline void run_lane(const void* args) { kernels::entry<Body>(*static_cast<const Body::Args*>(args), 0); }

extern "C" __attribute__((visibility("default")))
const KernelExport hipattn_emulated_kernel = {kAbiVersion, Body::kThreads, &runtime, run_lane};

}  // namespace hipattn::emulator
