#include "hip/runtime/kernel_set.h"
#include "hopper/attention/backward.h"

namespace hipattn::kernels {
const KernelSet<HopperAttentionBackward, DType::f16, KernelPath::matrix, Ints<64, 128>,
                Ints<kQuerySide, kKeySide>>
    hopper_backward_f16("HopperAttentionBackward");
const KernelSet<HopperAttentionBackward, DType::bf16, KernelPath::matrix, Ints<64, 128>,
                Ints<kQuerySide, kKeySide>>
    hopper_backward_bf16("HopperAttentionBackward");
}  // namespace hipattn::kernels
