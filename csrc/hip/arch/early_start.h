// Lets a launch that `starts_early` overlap the kernel before it. Only NVIDIA's sm_90 and later can.
#pragma once

#include "hip/arch/target.h"

namespace hipattn::kernels {

// The next kernel starts once every workgroup of this one has called it, or ended.
HIPATTN_DEVICE void let_next_kernel_start() {
#if HIPATTN_NVIDIA && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Waits until the kernel before has ended, and what it wrote can be read. Some thread of a kernel that starts
// early must call it, or later work could overtake the kernel before.
HIPATTN_DEVICE void await_previous_kernel() {
#if HIPATTN_NVIDIA && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

}  // namespace hipattn::kernels
