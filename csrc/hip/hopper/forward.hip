#include "hip/arch/target.h"

#if HIPATTN_NVIDIA
#include "hip/hopper/forward.h"
#include "hip/runtime/kernel_set.h"

namespace hipattn::kernels {
const KernelSet<HopperAttentionForward, DType::f16, KernelPath::matrix, Ints<64, 128, 192, 256>, Ints<2>>
    hopper_forward_f16("HopperAttentionForward");
const KernelSet<HopperAttentionForward, DType::bf16, KernelPath::matrix, Ints<64, 128, 192, 256>, Ints<2>>
    hopper_forward_bf16("HopperAttentionForward");
const KernelSet<HopperAttentionForward, DType::f16, KernelPath::matrix, Ints<64>, Ints<4>> hopper_tall_f16(
    "HopperAttentionForward");
const KernelSet<HopperAttentionForward, DType::bf16, KernelPath::matrix, Ints<64>, Ints<4>> hopper_tall_bf16(
    "HopperAttentionForward");
}  // namespace hipattn::kernels
#endif
