// What only some of attention's kernels support. All take any strides, windows, lengths, packed batches,
// grouped heads and sinks.
#pragma once

#include "hipattn/attention.h"
#include "host/common/features.h"

namespace hipattn::host {

inline constexpr Feature kMask{0, "masks"};
inline constexpr Feature kLogitTransforms{1, "biases, softcap and extreme scales"};
inline constexpr Feature kDropout{2, "dropout"};
inline constexpr Feature kPagedKv{3, "paged K and V"};
inline constexpr Feature kSplitKv{4, "split-KV"};

// Without kSplitKv, which is an option of the forward alone.
Needs needs_of(const AttentionInputs& inputs);

inline Needs needs_of(const AttentionParams& params) {
  Needs needs = needs_of(static_cast<const AttentionInputs&>(params));
  needs.add_if(params.key_splits > 1, kSplitKv);
  return needs;
}

}  // namespace hipattn::host
