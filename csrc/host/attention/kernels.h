// Attention's kernels, and the features that only some of them support. All take any strides, windows,
// lengths, packed batches, grouped heads and sinks.
#pragma once

#include "hipattn/attention.h"
#include "host/common/features.h"

namespace hipattn::host {

inline constexpr Feature kMask = "masks";
inline constexpr Feature kLogitTransforms = "biases, softcap and extreme scales";
inline constexpr Feature kLargeSoftcap = "a softcap over 128";
inline constexpr Feature kMixedHalves = "a 16-bit mask of another type than q's";
inline constexpr Feature kDropout = "dropout";
inline constexpr Feature kPagedKv = "paged K and V";
inline constexpr Feature kFp8Kv = "an fp8 cache";
inline constexpr Feature kSplitKv = "split-KV";

inline constexpr KernelSpec kGeneralForwardSpec{
    "general",
    "hip/attention/forward.h",
    "AttentionForward",
    {kMask, kLogitTransforms, kLargeSoftcap, kMixedHalves, kDropout, kPagedKv, kFp8Kv, kSplitKv}};
// With either of its tiles. It is built for 16-bit heads on matrix units.
inline constexpr KernelSpec kPlainForwardSpec{"plain", kGeneralForwardSpec.header, kGeneralForwardSpec.body};
// It and its backward are built for 16-bit heads from 33 to 128 on matrix units.
inline constexpr Features kUsualScoreMods{kMask, kLogitTransforms, kDropout};
inline constexpr KernelSpec kScoreModForwardSpec{"score-mod", kGeneralForwardSpec.header,
                                                 kGeneralForwardSpec.body, kUsualScoreMods};
// Its decode and paged variants are built for 16-bit heads of up to 256 on matrix units.
inline constexpr KernelSpec kCacheForwardSpec{"cache",
                                              kGeneralForwardSpec.header,
                                              kGeneralForwardSpec.body,
                                              {kLogitTransforms, kLargeSoftcap, kPagedKv, kFp8Kv, kSplitKv}};

// Each of these computes dQ, or dK and dV. The pipeline supports more with heads wider than 128.
inline constexpr Features kScoreMods{kMask, kLogitTransforms, kLargeSoftcap, kMixedHalves, kDropout};
inline constexpr KernelSpec kTiledBackward{"tiled", "hip/attention/backward.h", "AttentionBackward",
                                           kScoreMods};
inline constexpr KernelSpec kPipelinedBackward{"pipelined", "hip/attention/backward_pipeline.h",
                                               "AttentionBackwardPipeline"};
inline constexpr KernelSpec kScoreModBackward{"score-mod", kPipelinedBackward.header, kPipelinedBackward.body,
                                              kUsualScoreMods};
inline constexpr KernelSpec kWidePipelinedBackward{"pipelined", kPipelinedBackward.header,
                                                   kPipelinedBackward.body, kScoreMods};

// Without kSplitKv, which is an option of the forward alone.
Needs needs_of(const AttentionInputs& inputs);

inline Needs needs_of(const AttentionParams& params) {
  Needs needs = needs_of(static_cast<const AttentionInputs&>(params));
  needs.add_if(params.key_splits > 1, kSplitKv);
  return needs;
}

}  // namespace hipattn::host
