#include "hip/arch/target.h"

#if HIPATTN_NVIDIA
#include "hip/hopper/gemm.h"
#include "hip/runtime/kernel_set.h"

namespace hipattn::kernels {
const KernelSet<HopperConv1x1, DType::f16, KernelPath::matrix, Ints<128, 256>> hopper_conv_f16(
    "HopperConv1x1");
const KernelSet<HopperConv1x1, DType::bf16, KernelPath::matrix, Ints<128, 256>> hopper_conv_bf16(
    "HopperConv1x1");
}  // namespace hipattn::kernels
#endif
