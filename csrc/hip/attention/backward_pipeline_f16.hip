#include "hip/attention/backward_pipeline.h"
#include "hip/runtime/kernel_set.h"

namespace hipattn::kernels {
const KernelSet<AttentionBackwardPipeline, DType::f16, KernelPath::matrix,
                Ints<64, 96, 128, 256, kAnyHeadSize>, Ints<kQuerySide, kKeySide>>
    backward_pipeline_f16("AttentionBackwardPipeline");
}  // namespace hipattn::kernels
