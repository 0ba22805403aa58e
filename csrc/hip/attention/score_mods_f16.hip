#include "hip/attention/backward_pipeline.h"
#include "hip/attention/forward.h"
#include "hip/runtime/kernel_set.h"

namespace hipattn::kernels {
const KernelSet<AttentionForward, DType::f16, KernelPath::matrix, Ints<64, 128>, Ints<kScoreModForward>>
    score_mod_forward_f16("AttentionForward");
const KernelSet<AttentionBackwardPipeline, DType::f16, KernelPath::matrix, Ints<64, 128>,
                Ints<kQuerySide + kWithScoreMods, kKeySide + kWithScoreMods>>
    score_mod_backward_f16("AttentionBackwardPipeline");
}  // namespace hipattn::kernels
