// Flash attention, backward. It is deterministic, and its workspace is linear in the lengths, but for a
// byte for each 4,096 elements of a mask.
#pragma once

#include "hipattn/attention.h"

namespace hipattn {

// The inputs are the forward's, and may not be a key cache. Every element of each gradient is written.
struct AttentionBackwardParams : AttentionInputs {
  // From the forward. A 16-bit `out` needs its residual.
  TensorView<4> out;
  std::optional<TensorView<4>> out_residual;
  TensorView<4> softmax_state;
  // f32 [B, H, Sq], in place of those last two, and less exact. With `out`, it may be merged over more keys
  // than k has: the gradients are then those of that whole attention, through these keys. A row whose lse is
  // infinite, of either sign, saw no key.
  std::optional<TensorView<3>> lse;

  // With any strides.
  TensorView<4> grad_out;
  std::optional<TensorView<3>> grad_lse;

  // Shaped like q, k and v, with a last stride of 1. grad_k and grad_v go together.
  std::optional<TensorView<4>> grad_q, grad_k, grad_v;
  // Of any float type. It is summed over each dimension in which its size is 1.
  std::optional<TensorView<4>> grad_mask;
  std::optional<TensorView<1>> grad_sinks;  // of any float type
  std::optional<TensorView<3>> delta;       // f32 [B, H, Sq]: each row's sum of grad_out * out
};

struct AttentionBackwardPlan {
  KernelPath path = KernelPath::scalar;
  int64_t workspace_bytes = 0;

  // Internal. A launch that is not needed has no workgroups.
  Launch row_terms, mask_map, query_order, key_order, queries, keys, deltas, mask, sinks, offset_check;
  bool unpacks_heads = false;  // on the query side
  detail::PlanBasis<AttentionBackwardParams> basis;
};

// `path` must be the one that the forward's plan took: only then are the recomputed scores the same.
AttentionBackwardPlan plan_attention_backward(const AttentionBackwardParams& params, const Device& device,
                                              KernelPath path = KernelPath::automatic);

Explanation explain_attention_backward(const AttentionBackwardParams& params, const Device& device,
                                       KernelPath path = KernelPath::automatic);

// `workspace` holds plan.workspace_bytes, aligned to 16 bytes, with any contents.
void launch_attention_backward(const AttentionBackwardParams& params, const AttentionBackwardPlan& plan,
                               void* workspace, Queue& queue);

}  // namespace hipattn
