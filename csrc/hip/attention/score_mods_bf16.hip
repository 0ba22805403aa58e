#include "hip/attention/backward_pipeline.h"
#include "hip/attention/forward.h"
#include "hip/runtime/kernel_set.h"

namespace hipattn::kernels {
const KernelSet<AttentionForward, DType::bf16, KernelPath::matrix, Ints<64, 128>, Ints<kScoreModForward>>
    score_mod_forward_bf16("AttentionForward");
const KernelSet<AttentionBackwardPipeline, DType::bf16, KernelPath::matrix, Ints<64, 128>,
                Ints<kQuerySide + kWithScoreMods, kKeySide + kWithScoreMods>>
    score_mod_backward_bf16("AttentionBackwardPipeline");
}  // namespace hipattn::kernels
