#include "hip/attention/backward.h"
#include "hip/attention/exact_deltas.h"
#include "hip/attention/mask_gradient.h"
#include "hip/runtime/kernel_set.h"

namespace hipattn::kernels {
const KernelSet<AttentionBackward, DType::f16, KernelPath::scalar, Ints<32, 64, 128, kAnyHeadSize>,
                Ints<kQuerySide, kKeySide>>
    scalar_backward_f16("AttentionBackward");
const KernelSet<AttentionMaskGradient, DType::f16, KernelPath::scalar, Ints<0>> scalar_mask_gradient_f16(
    "AttentionMaskGradient");
const KernelSet<AttentionExactDeltas, DType::f16, KernelPath::scalar, Ints<0>> scalar_exact_deltas_f16(
    "AttentionExactDeltas");
}  // namespace hipattn::kernels
