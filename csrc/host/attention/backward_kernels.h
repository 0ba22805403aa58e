// The kernels of attention's backward pass, and what each supports.
#pragma once

#include "host/attention/features.h"

namespace hipattn::host {

inline constexpr Features kScoreMods{kMask, kLogitTransforms, kDropout};

// Each of these computes dQ, or dK and dV. The pipeline supports more with heads wider than 128.
inline constexpr KernelSpec kTiledBackward{"tiled", "hip/attention/backward.h", "AttentionBackward",
                                           kScoreMods};
inline constexpr KernelSpec kPipelinedBackward{
    "pipelined", "hip/attention/backward_pipeline.h", "AttentionBackwardPipeline", {}};
inline constexpr KernelSpec kWidePipelinedBackward{"pipelined", kPipelinedBackward.header,
                                                   kPipelinedBackward.body, kScoreMods};

}  // namespace hipattn::host
