#include "hip/attention/backward.h"
#include "hip/attention/exact_deltas.h"
#include "hip/attention/mask_gradient.h"
#include "hip/runtime/kernel_set.h"

namespace hipattn::kernels {
const KernelSet<AttentionBackward, DType::f16, KernelPath::matrix, Ints<32, 64, 128, kAnyHeadSize>,
                Ints<kQuerySide, kKeySide>>
    backward_f16("AttentionBackward");
const KernelSet<AttentionMaskGradient, DType::f16, KernelPath::matrix, Ints<0>> mask_gradient_f16(
    "AttentionMaskGradient");
const KernelSet<AttentionExactDeltas, DType::f16, KernelPath::matrix, Ints<0>> exact_deltas_f16(
    "AttentionExactDeltas");
}  // namespace hipattn::kernels
