// Attention over two sets of keys, from its results over each:
//
//   lse = log(exp(lse_a) + exp(lse_b))
//   out = exp(lse_a - lse) * out_a + exp(lse_b - lse) * out_b
#pragma once

#include <cstdint>

#include "hipattn/plan.h"
#include "hipattn/queue.h"
#include "hipattn/tensor.h"

namespace hipattn {

// A part whose lse is infinite, of either sign, saw no key and counts for nothing, whatever its out holds.
// Two such parts give 0 and -inf. Packed sequences have B = 1.
struct MergeParams {
  TensorView<4> out_a, out_b;  // [B, S, H, D]: f16, bf16 or f32
  TensorView<3> lse_a, lse_b;  // f32 [B, H, S]

  // In the parts' type, or f32 if they differ. It may be exactly out_a or out_b. No other overlap with a
  // result is allowed.
  TensorView<4> out;
  TensorView<3> lse;
};

struct MergePlan {
  int64_t workspace_bytes = 0;  // always 0

  // Internal.
  Launch merge;
  detail::PlanBasis<MergeParams> basis;
};

// These act as attention's do, and a plan serves any strides with the same bits. There is no product, so
// every path runs the same kernel.
MergePlan plan_merge(const MergeParams& params, const Device& device,
                     KernelPath path = KernelPath::automatic);

Explanation explain_merge(const MergeParams& params, const Device& device,
                          KernelPath path = KernelPath::automatic);

void launch_merge(const MergeParams& params, const MergePlan& plan, void* workspace, Queue& queue);

}  // namespace hipattn
