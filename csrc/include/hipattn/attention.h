// Flash attention, forward.
#pragma once

#include <cstdint>
#include <optional>

#include "hipattn/plan.h"
#include "hipattn/queue.h"
#include "hipattn/tensor.h"

namespace hipattn {

inline constexpr int kMaxAttentionHeadSize = 512;
inline constexpr int kMaxKeySplits = 128;

// What is attended to, and how. A key that no query of its sequence sees has no effect, whatever it holds.
struct AttentionInputs {
  TensorView<4> q;             // [B, Sq, H, D]
  TensorView<4> k;             // [B, Sk, Hk, D]
  TensorView<4> v;             // [B, Sk, Hk, Dv]
  std::optional<float> scale;  // 1 / sqrt(D) unless it is given

  // Query i has the position p = i + Sk - Sq, or p = i with `top_left`. It sees the keys from
  // p - window_left to p + window_right, where a negative side has no limit. Causal is window_right = 0.
  int64_t window_left = -1;
  int64_t window_right = -1;
  bool top_left = false;

  std::optional<TensorView<4>> mask;          // [B, H, Sq, Sk]: bool, or an additive f16, bf16 or f32
  float softcap = 0;                          // 0 is off
  std::optional<TensorView<2>> alibi_slopes;  // f32 [B, H]
  std::optional<TensorView<1>> sinks;         // [H], f16, bf16 or f32

  // bool [B, H, ceil(Sq / block_rows), ceil(Sk / block_keys)]. A query sees a key only if their block is
  // true.
  std::optional<TensorView<4>> block_mask;
  int64_t block_rows = 0, block_keys = 0;

  float dropout = 0;
  std::optional<TensorView<1>> dropout_seed;  // i64 [2] on the device: a key and a stream
  // Sequence b draws the mask of sequence first + b * step, so that a batch can be launched in slices.
  int64_t dropout_first_sequence = 0;
  int64_t dropout_sequence_step = 1;
  // How many such slices there are. Each takes the kernel that the whole batch would. With the key_splits of
  // the whole batch's plan, it also gives the same bits.
  int64_t batch_slices = 1;

  // A padded batch: i32 [B], clamped to the tensors' lengths.
  std::optional<TensorView<1>> seqlens_q, seqlens_k;

  // Packed sequences: both i32 [sequences + 1], with B = 1 in q, k, v and the outputs. The slopes then have a
  // row for each sequence. Queries that lie in no sequence see no key. With a block table, which also has a
  // row for each sequence, only the differences of offsets_k count, and seqlens_k may take its place. A
  // sequence that reaches outside its tensor gets NaN, and so do all if an offset falls.
  std::optional<TensorView<1>> offsets_q, offsets_k;

  // A key cache, whose first dimension need not be B. Its keys run from left_padding[b] up to
  // seqlens_k[b] + appended_keys. With a block table, k and v are [pages, page size, Hk, D or Dv].
  // A sequence gets NaN if those keys, their row or one of their pages lies outside the cache.
  bool is_cache = false;                                   // implied by any of the rest
  std::optional<TensorView<1>> cache_index, left_padding;  // i32 [B]
  std::optional<TensorView<2>> block_table;                // i32 [B, pages of a sequence]
  int64_t appended_keys = 0;

  // With a 16-bit q, a cache may be e4m3fn or e4m3fnuz. Its values are its codes times these, which are f32
  // [sequences, Hk] and by default 1. One that is not positive and finite gives its heads NaN.
  std::optional<TensorView<2>> k_descale, v_descale;
};

struct AttentionParams : AttentionInputs {
  TensorView<4> out;  // [B, Sq, H, Dv], with a last stride of 1
  TensorView<3> lse;  // f32 [B, H, Sq]
  // Split-KV, where 0 lets the plan choose. For packed sequences in pages, it is the most that one gets. With
  // 1, the bits of a packed or cached sequence don't depend on the rest of its batch.
  int key_splits = 0;

  // For backward alone.
  std::optional<TensorView<4>> out_residual;   // what rounding took from a 16-bit `out`, laid out like it
  std::optional<TensorView<4>> softmax_state;  // f32 [B, H, Sq, 2], dense within each batch
};

struct AttentionPlan {
  KernelPath path = KernelPath::scalar;
  // Where they follow the lengths on the device, the most that a sequence may get. It may pass kMaxKeySplits.
  int key_splits = 1;
  int64_t workspace_bytes = 0;

  // Internal.
  bool unpacks_heads = false;
  Launch mask_map, tile_order;  // have workgroups only where they pay
  Launch work_list;             // has one where the lengths of a cache's sequences may differ
  Launch forward;
  Launch decode;        // takes the list's sequences that have few rows, if `forward` is for the others
  Launch merge;         // has workgroups only with split-KV
  Launch offset_check;  // and this only for packed sequences without pages
  detail::PlanBasis<AttentionParams> basis;
};

// Reads shapes, types and options, never data. It serves any strides with the same bits, and those it is
// given fastest. Throws InvalidArgument for bad parameters, and DeviceError for a forced path that can't be
// used.
AttentionPlan plan_attention(const AttentionParams& params, const Device& device,
                             KernelPath path = KernelPath::automatic);

Explanation explain_attention(const AttentionParams& params, const Device& device,
                              KernelPath path = KernelPath::automatic);

// `workspace` holds plan.workspace_bytes, aligned to 16 bytes, with any contents.
void launch_attention(const AttentionParams& params, const AttentionPlan& plan, void* workspace,
                      Queue& queue);

}  // namespace hipattn
