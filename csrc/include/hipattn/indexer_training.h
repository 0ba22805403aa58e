// What trains the indexer: its scores for listed keys, and the gradients of those or of all its scores.
//
// Both take the IndexerInputs of indexer.h with f16, bf16 or f32 keys that are not paged. `round_to_half` and
// `use_fast_accum` have no effect. A list says what a token sees, so it can't go with `causal`, `k_start` or
// `k_end`.
#pragma once

#include "hipattn/indexer.h"

namespace hipattn {

struct SparseIndexerParams : IndexerInputs {
  TensorView<3> indices;  // i32 [B, T, topk]
  // f32 [B, T, topk], with a last stride of 1. A negative entry scores -inf, and one of N or more NaN.
  TensorView<3> out;
};

// With g = scale * k_scale[n] * grad_out[t, n] for the keys that token t sees or lists, and dot = q[t, h] .
// k[n]:
//
//   grad_weights[t, h] = the sum over n of g * relu(dot)
//   grad_q[t, h]       = the sum over n of g * weights[t, h] * k[n], where dot > 0
//   grad_k[n]          = the sum over t and h of g * weights[t, h] * q[t, h], where dot > 0
struct IndexerBackwardParams : IndexerInputs {
  std::optional<TensorView<3>> indices;  // if the scores were of listed keys
  TensorView<3> grad_out;                // f32, with the scores' shape

  // Each that is wanted has its input's shape and type, and a last stride of 1.
  std::optional<TensorView<4>> grad_q;
  std::optional<TensorView<3>> grad_k, grad_weights;

  // grad_k takes one f32 copy of k, and at most this much more, unless one token's lists need more: 4 * D
  // bytes for each entry, in all batches. Its last bits depend on the limit.
  int64_t workspace_limit = int64_t{128} << 20;
};

struct SparseIndexerPlan {
  KernelPath path = KernelPath::scalar;
  int64_t workspace_bytes = 0;

  // Internal.
  Launch scores;
  detail::PlanBasis<SparseIndexerParams> basis;
};

struct IndexerBackwardPlan {
  KernelPath path = KernelPath::scalar;
  int64_t workspace_bytes = 0;

  // Internal. With lists, `key_terms` and `scatter` repeat for each window of tokens.
  Launch queries, clear, key_terms, scatter, key_sums;
  int64_t token_groups = 0;  // the tokens of a window, or without lists the terms of each key's gradient
  detail::PlanBasis<IndexerBackwardParams> basis;
};

// These never read data, and throw as those of indexer.h do.
SparseIndexerPlan plan_sparse_indexer_scores(const SparseIndexerParams& params, const Device& device,
                                             KernelPath path = KernelPath::automatic);
IndexerBackwardPlan plan_indexer_backward(const IndexerBackwardParams& params, const Device& device,
                                          KernelPath path = KernelPath::automatic);

Explanation explain_sparse_indexer_scores(const SparseIndexerParams& params, const Device& device,
                                          KernelPath path = KernelPath::automatic);
Explanation explain_indexer_backward(const IndexerBackwardParams& params, const Device& device,
                                     KernelPath path = KernelPath::automatic);

// `workspace` holds plan.workspace_bytes, aligned to 16 bytes, with any contents. Scores need none.
void launch_sparse_indexer_scores(const SparseIndexerParams& params, const SparseIndexerPlan& plan,
                                  void* workspace, Queue& queue);
void launch_indexer_backward(const IndexerBackwardParams& params, const IndexerBackwardPlan& plan,
                             void* workspace, Queue& queue);

}  // namespace hipattn
