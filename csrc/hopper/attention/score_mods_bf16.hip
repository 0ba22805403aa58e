#include "hip/runtime/kernel_set.h"
#include "hopper/attention/backward.h"
#include "hopper/attention/forward.h"

namespace hipattn::kernels {
const KernelSet<HopperAttentionForward, DType::bf16, KernelPath::matrix, Ints<64, 128>, Ints<kModifiesScores>>
    hopper_score_mod_forward_bf16("HopperAttentionForward");
const KernelSet<HopperAttentionBackward, DType::bf16, KernelPath::matrix, Ints<64, 128>,
                Ints<kQuerySide + kWithScoreMods, kKeySide + kWithScoreMods>>
    hopper_score_mod_backward_bf16("HopperAttentionBackward");
}  // namespace hipattn::kernels
