// Chooses a GEMM's kernel, among those that hip/conv1x1/kernels.h lists.
#pragma once

#include "host/conv1x1/gemm.h"
#include "host/conv1x1/kernels.h"

namespace hipattn::host {

Needs needs_of(const Gemm& gemm, const Device& device, KernelPath path);
KernelId choose_gemm_kernel(const Gemm& gemm, const Device& device, KernelPath path);
kernels::GemmTiles tiles_of(const KernelId& kernel, const Device& device);

// Whether a portable kernel has loaders for these strides and alignments.
bool can_read(const KernelId& kernel, const Gemm& gemm, const Device& device);

}  // namespace hipattn::host
