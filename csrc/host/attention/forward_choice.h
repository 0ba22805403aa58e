// Chooses the forward pass's kernels.
#pragma once

#include "hip/attention/forward_tiles.h"
#include "hipattn/attention.h"

namespace hipattn::host {

// A cache's sequence with up to this many rows for a key head takes the decode kernel.
inline constexpr int kFewRows = 16;

struct ForwardKernels {
  KernelId forward;
  std::optional<KernelId> decode;  // for the sequences with few rows, if `forward` takes only the others
  bool is_listed = false;          // see work_list.h
};

ForwardKernels choose_forward_kernels(const AttentionParams& params, const Device& device, KernelPath path);

kernels::ForwardTiles tiles_of(const Device& device, const KernelId& kernel);

}  // namespace hipattn::host
