#include "hip/attention/backward.h"
#include "hip/attention/exact_deltas.h"
#include "hip/attention/mask_gradient.h"
#include "hip/runtime/kernel_set.h"

namespace hipattn::kernels {
const KernelSet<AttentionBackward, DType::bf16, KernelPath::scalar, Ints<32, 64, 128, kAnyHeadSize>,
                Ints<kQuerySide, kKeySide>>
    scalar_backward_bf16("AttentionBackward");
const KernelSet<AttentionMaskGradient, DType::bf16, KernelPath::scalar, Ints<0>> scalar_mask_gradient_bf16(
    "AttentionMaskGradient");
const KernelSet<AttentionExactDeltas, DType::bf16, KernelPath::scalar, Ints<0>> scalar_exact_deltas_bf16(
    "AttentionExactDeltas");
}  // namespace hipattn::kernels
