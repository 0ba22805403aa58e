#include "hip/attention/backward.h"
#include "hip/attention/mask_gradient.h"
#include "hip/runtime/kernel_set.h"

namespace hipattn::kernels {
const KernelSet<AttentionBackward, DType::f32, KernelPath::scalar, Ints<32, 64, 128, kAnyHeadSize>,
                Ints<kQuerySide, kKeySide>>
    scalar_backward_f32("AttentionBackward");
const KernelSet<AttentionMaskGradient, DType::f32, KernelPath::scalar, Ints<0>> scalar_mask_gradient_f32(
    "AttentionMaskGradient");
}  // namespace hipattn::kernels
