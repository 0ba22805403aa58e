// Attention in which each token lists its own keys, as in DeepSeek V3.2 and V4, and the decoding of their
// latent caches.
#pragma once

#include <cstdint>
#include <optional>

#include "hipattn/plan.h"
#include "hipattn/queue.h"
#include "hipattn/tensor.h"

namespace hipattn {

inline constexpr int kMaxSparseHeadSize = 576;
inline constexpr int kMaxSparseValueSize = 512;

struct SparseAttentionInputs {
  TensorView<4> q;  // [B, S, H, D]
  // [B, N, Hk, D], or with `is_paged` [pages, page size, Hk, D]. Beside a bf16 q, pages may instead hold fp8
  // records: [pages, page size, 1, 656] for D = 576 and [pages, page size, 1, 584] for D = 512, in the type
  // of their codes.
  TensorView<4> k;
  // [B, N, Hk, Dv], and not with pages. Without it, the values are the keys' first Dv columns.
  std::optional<TensorView<4>> v;
  std::optional<TensorView<1>> sinks;  // [H], f16, bf16 or f32
  std::optional<float> scale;          // 1 / sqrt(D) unless it is given
  bool is_paged = false;

  // i32 [B, S, topk]: keys, or with pages slots, which are page * page size + position in the page. A
  // negative one is skipped. One past the end gives its token NaN, unless `skips_past_end`.
  std::optional<TensorView<3>> indices;
  bool skips_past_end = false;
  // i32 [B, S], clamped: how much of each list counts.
  std::optional<TensorView<2>> lengths;

  // A second cache, with its own page size and fp8 type, whose keys join the same softmax.
  std::optional<TensorView<4>> extra_k;
  std::optional<TensorView<3>> extra_indices;
  std::optional<TensorView<2>> extra_lengths;

  // i32 [B, pages of a sequence], in place of `indices`: each token takes all its sequence's keys, of which
  // `lengths` [B, 1] gives the number. With `causal`, the last token takes all, and each earlier one takes
  // one fewer. A length or a page out of range gives the sequence NaN.
  std::optional<TensorView<2>> block_table;
  bool causal = false;
};

struct SparseAttentionParams : SparseAttentionInputs {
  TensorView<4> out;  // [B, S, H, Dv], with a last stride of 1
  TensorView<3> lse;  // f32 [B, H, S]
  // lse then leaves out the sinks, and is +inf for a row that has no key.
  bool has_flash_mla_lse = false;
  std::optional<TensorView<3>> max_logits;  // like lse

  // For backward alone.
  std::optional<TensorView<4>> out_residual;   // what rounding took from a 16-bit `out`, laid out like it
  std::optional<TensorView<4>> softmax_state;  // f32 [B, S, H, 2], dense
};

struct SparseAttentionPlan {
  KernelPath path = KernelPath::scalar;
  int64_t workspace_bytes = 0;

  // Internal.
  int splits = 1, shares = 0;
  int64_t pieces = 0;
  Launch forward, merge;
  detail::PlanBasis<SparseAttentionParams> basis;
};

// These act as attention's do.
SparseAttentionPlan plan_sparse_attention(const SparseAttentionParams& params, const Device& device,
                                          KernelPath path = KernelPath::automatic);

Explanation explain_sparse_attention(const SparseAttentionParams& params, const Device& device,
                                     KernelPath path = KernelPath::automatic);

void launch_sparse_attention(const SparseAttentionParams& params, const SparseAttentionPlan& plan,
                             void* workspace, Queue& queue);

// For a forward pass with `indices`, and with no pages, lengths or second cache. Give it the same path.
struct SparseAttentionBackwardParams : SparseAttentionInputs {
  TensorView<4> out, softmax_state;
  std::optional<TensorView<4>> out_residual;
  TensorView<4> grad_out;
  std::optional<TensorView<3>> grad_lse;

  // Each has its input's type and shape, and a last stride of 1. Those of k and v come together, but where
  // the values are the keys' first columns, grad_v may be left out. grad_k then includes it, which is faster.
  std::optional<TensorView<4>> grad_q, grad_k, grad_v;
  std::optional<TensorView<1>> grad_sinks;

  // The keys' gradients take as many tokens at a time as this holds, and at least one.
  int64_t chunk_bytes = int64_t{1} << 30;
};

struct SparseAttentionBackwardPlan {
  KernelPath path = KernelPath::scalar;
  int64_t workspace_bytes = 0;

  // Internal.
  int chunk_batches = 1, chunk_tokens = 1;
  detail::PlanBasis<SparseAttentionBackwardParams> basis;
};

SparseAttentionBackwardPlan plan_sparse_attention_backward(const SparseAttentionBackwardParams& params,
                                                           const Device& device,
                                                           KernelPath path = KernelPath::automatic);

Explanation explain_sparse_attention_backward(const SparseAttentionBackwardParams& params,
                                              const Device& device, KernelPath path = KernelPath::automatic);

void launch_sparse_attention_backward(const SparseAttentionBackwardParams& params,
                                      const SparseAttentionBackwardPlan& plan, void* workspace, Queue& queue);

// Quantises keys into records. Each scale is the least power of two, from 2^-13 up, that brings its values
// within 448, or 224 in e4m3fnuz.
struct RecordAppendParams {
  TensorView<2> new_k;  // bf16 [tokens, 576 or 512]
  TensorView<4> k;      // records, as above. It may overlap nothing.
  // i32 or i64, for the first tokens or for all. A token whose slot lies outside the cache is skipped.
  TensorView<1> slots;
};

struct RecordAppendPlan {
  int64_t workspace_bytes = 0;

  // Internal.
  Launch append;
  detail::PlanBasis<RecordAppendParams> basis;
};

// One kernel serves every path.
RecordAppendPlan plan_record_append(const RecordAppendParams& params, const Device& device,
                                    KernelPath path = KernelPath::automatic);

Explanation explain_record_append(const RecordAppendParams& params, const Device& device,
                                  KernelPath path = KernelPath::automatic);

void launch_record_append(const RecordAppendParams& params, const RecordAppendPlan& plan, void* workspace,
                          Queue& queue);

}  // namespace hipattn
