// The indexer of DeepSeek V3.2 and V4: each token's score for each key, and each token's top keys.
//
//   score[b, t, n] = scale * k_scale[b, n] * the sum over h of weights[b, t, h] * relu(q[b, t, h] . k[b, n])
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "hipattn/plan.h"
#include "hipattn/queue.h"
#include "hipattn/tensor.h"

namespace hipattn {

inline constexpr int kMaxIndexerHeadSize = 256;

// Ranges and positions on the device may hold any value: a token sees those of its keys that lie from 0 to N.
struct IndexerInputs {
  TensorView<4> q;                       // [B, T, H, D]: f16, bf16, f32 or fp8
  TensorView<3> k;                       // [B, N, D]: q's type, or the other fp8 format
  TensorView<3> weights;                 // [B, T, H]: f16, bf16, f32 or q's type
  std::optional<TensorView<2>> k_scale;  // f32 [B, N]
  float scale = 1;
  bool round_to_half = false;  // lets f32 be rounded to f16 for the matrix units

  // With `causal`, token t sees the keys below (pos0 + positions[b] + t + 1) / ratio.
  bool causal = false;
  int64_t pos0 = 0;  // the one option that may change between the launches of a plan
  int64_t ratio = 1;
  std::optional<TensorView<1>> positions;       // i32 [B]
  std::optional<TensorView<2>> k_start, k_end;  // i32 [B, T]: each token sees at most these keys

  // With a block table, k is [pages, page size, D] and k_scale is [pages, page size]. N is then `paged_keys`.
  // Without `causal` and `k_end`, keys that the table doesn't reach are hidden.
  //
  // A sequence is invalid if a key from the first that its tokens see to the last has no page in k, or no
  // entry in the table. All scores that its tokens see are then NaN, and its lists are all -1. For lists,
  // keys past both N and the table count too.
  std::optional<TensorView<2>> block_table;  // i32 [B, pages of a sequence]
  int64_t paged_keys = 0;

  bool use_fast_accum = false;  // lets fp8 run on units that keep fewer bits of a sum than f32

  // With it, k is fp8 [pages, page size, D + 4 or more], and there is no k_scale. Read row after row, a
  // page's bytes are its keys and then their f32 scales. Where pages are contiguous and their scales aligned,
  // views of the two as k and k_scale are faster.
  bool is_packed = false;

  // With it, fp8 pages are in aiter's order. Read row after row, a page has column c of slot s at byte
  // s / 16 * 16 * D + c / 16 * 256 + s % 16 * 16 + c % 16. 16 must divide the page size and D. Scales don't
  // move.
  bool is_shuffled = false;
};

struct IndexerScoresParams : IndexerInputs {
  TensorView<3> out;  // f32 [B, T, N], with a last stride of 1. A hidden key scores -inf.
};

struct IndexerTopkParams : IndexerInputs {
  // i32 [B, T, topk], with a last stride of 1. Visible keys by falling score, with ties to the lower key and
  // NaN first, and then -1.
  TensorView<3> out;
  // The most workspace to use, unless one row of scores is larger.
  int64_t workspace_limit = int64_t{128} << 20;
  bool sorted = true;  // without it, the same keys come in rising order, and then -1
};

namespace detail {

// Each of `levels` launches cuts top-k's rows into parts, and keeps the best keys of each part.
struct RowSharing {
  int levels = 0;
  int part_keys = 0;
};

}  // namespace detail

struct IndexerPlan {
  KernelPath path = KernelPath::scalar;
  int64_t workspace_bytes = 0;

  // Internal. Top-k repeats these launches for each window of rows that fits the workspace.
  Launch scores;
  std::vector<Launch> selects;  // only for top-k
  Launch page_check;            // has workgroups only for paged keys, and runs once
  int64_t window_batches = 0, window_tokens = 0;
  int workgroup_tokens = 1;
  int tile_keys = 0, tile_heads = 0;
  int tail_groups = 0;  // the last groups of tokens, which several workgroups share
  int key_splits = 1;
  detail::RowSharing sharing;
  detail::PlanBasis<IndexerTopkParams> basis;  // for scores too
};

// These never read data. A plan serves any strides with the same bits, and those it is given fastest. They
// throw InvalidArgument for bad parameters, and DeviceError for a forced path that can't be used.
IndexerPlan plan_indexer_scores(const IndexerScoresParams& params, const Device& device,
                                KernelPath path = KernelPath::automatic);
IndexerPlan plan_indexer_topk(const IndexerTopkParams& params, const Device& device,
                              KernelPath path = KernelPath::automatic);

Explanation explain_indexer_scores(const IndexerScoresParams& params, const Device& device,
                                   KernelPath path = KernelPath::automatic);
Explanation explain_indexer_topk(const IndexerTopkParams& params, const Device& device,
                                 KernelPath path = KernelPath::automatic);

// `workspace` holds plan.workspace_bytes, aligned to 16 bytes, with any contents. Scores need none.
void launch_indexer_scores(const IndexerScoresParams& params, const IndexerPlan& plan, void* workspace,
                           Queue& queue);
void launch_indexer_topk(const IndexerTopkParams& params, const IndexerPlan& plan, void* workspace,
                         Queue& queue);

}  // namespace hipattn
