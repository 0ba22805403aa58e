// What the host passes to attention's backward kernels.
#pragma once

#include "hip/attention/args.h"

namespace hipattn::kernels {

// All that the gradient of a score needs to know of its query row.
//
// A row is saturated if its sum of weights rounded to that of one key, its leader. The leader's
// dP - rowsum(dO * O) is then 0. Computed, it would be rounding noise, which huge logits magnify, so its
// gradient is dLSE alone. Such a row's `log2_sum` is 0, and carries dLSE scaled down until it counts as 0.
struct alignas(16) RowTerms {
  static constexpr float kLeaderScale = 0x1p-60F;
  static constexpr float kLeastLog2Sum = 0x1p-30F;  // under that of any row that is not saturated

  float max, log2_sum;  // the SoftmaxState
  float delta;          // rowsum(dO * O) - dLSE
  float unscale;        // multiplies dP: 1, or what undoes the power of two on a scaled dO

  constexpr bool is_saturated() const { return -kLeastLog2Sum < log2_sum && log2_sum < kLeastLog2Sum; }
  constexpr float leader_gradient() const { return log2_sum / kLeaderScale; }
};

// Incoming gradients are often subnormal in fp16. Where a product would read those as 0, the row terms'
// kernel writes dO again, with each row scaled by a power of two.
constexpr bool scales_grad_out(ProductKind kind) { return kind.flushes_subnormals(); }

struct BackwardArgs {
  AttentionArgs inputs;
  HeadsView out, out_residual, grad_out, grad_lse;
  const SoftmaxState* softmax_state;
  int64_t state_batch_stride;
  int rows;                    // of `softmax_state` and `row_terms`, in the order [batch, head, position]
  float log2_unit;             // the logit unit times log2(e), which a kernel would compute into a VGPR
  RowTerms* row_terms;         // in the workspace
  HeadsView operand_grad_out;  // what the products read: `grad_out`, or its scaled copy

  HeadsView grad_q, grad_k, grad_v, grad_mask, grad_sinks;

  // A workgroup's head, in `order`, has these digits, fastest first. What is left is the sequence.
  TileScheduler order;
  Divisor slices, key_heads;
  TileOrder by_work;
  bool has_whole_chunks;    // in both streamed tensors: see StreamSource
  bool has_interior_tiles;  // that, and the kernel either finds its plain tiles or has no others

  // For the mask's gradient, which takes query heads one by one.
  int mask_batches, mask_heads, mask_queries, mask_keys;  // the gradient's sizes

  // Which of a head's tiles starts after `rank` others. Under a causal mask the first keys and the last
  // queries have the most work. For always_inline, see ForwardScheduler.
  template <bool OwnsKeys, bool MayBeOrdered>
  [[gnu::always_inline]] constexpr int tile_at(int sequence, int group, int rank) const {
    const int usual = OwnsKeys ? rank : order.tiles.value - 1 - rank;
    return MayBeOrdered ? by_work.at(sequence, group, rank, usual) : usual;
  }
};

}  // namespace hipattn::kernels
