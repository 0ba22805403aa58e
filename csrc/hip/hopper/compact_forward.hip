#include "hip/arch/target.h"

#if HIPATTN_NVIDIA
#include "hip/hopper/compact_forward.h"
#include "hip/runtime/kernel_set.h"

namespace hipattn::kernels {
const KernelSet<HopperCompactForward, DType::f16, KernelPath::matrix, Ints<64, 128>> compact_f16(
    "HopperCompactForward");
const KernelSet<HopperCompactForward, DType::bf16, KernelPath::matrix, Ints<64, 128>> compact_bf16(
    "HopperCompactForward");
}  // namespace hipattn::kernels
#endif
