// What the host passes to the attention kernels. hipattn/attention.h says what the options mean.
#pragma once

#include "hip/attention/tile_scheduler.h"
#include "hip/tile/divisor.h"
#include "hip/tile/layout.h"

namespace hipattn::kernels {

inline constexpr float kLog2OfE = 1.4426950408889634F;
inline constexpr float kLogOf2 = 0.6931471805599453F;

// [batch, position, head, column]. The data of an absent tensor is null.
struct HeadsView {
  void* data;
  int64_t batch_stride, position_stride, head_stride, column_stride;
  Access access;
  DType dtype;

  // Unsigned indices take half the instructions.
  constexpr int64_t offset(unsigned batch, unsigned position, unsigned head) const {
    return batch * batch_stride + position * position_stride + head * head_stride;
  }
};

// A small tensor with one or two dimensions, such as the lengths or the block table.
template <class Value>
struct TableView {
  const Value* data;
  int64_t row_stride, column_stride;

  constexpr Value at(int row, int column = 0) const {
    return data[row * row_stride + column * column_stride];
  }
};

// Where each sequence's queries and keys lie.
struct BatchArgs {
  int sequences;
  int query_capacity;  // the positions that q has
  int key_capacity;    // the positions that k has, or that a row of the block table covers
  int key_batches;     // k's first size
  int appended_keys;
  bool is_cache;  // seqlens_k out of range then invalidates a sequence, and is not clamped
  Divisor page_size;
  TableView<int32_t> seqlens_q, seqlens_k, offsets_q, offsets_k, cache_index, left_padding, block_table;
};

struct DropoutArgs {
  TableView<int64_t> seed;  // null without dropout
  uint32_t threshold;       // a score is kept if its 16 random bits reach this
  float keep_scale;
  uint32_t first_head, heads_per_sequence;  // number the batch's heads, for Philox's counter
};

struct AttentionArgs {
  HeadsView q, k, v;
  BatchArgs batch;
  int heads;
  Divisor group;  // query heads for each key head
  int head_size, value_size;

  int window_left, window_right;  // a side without a limit is wider than any sequence
  bool top_left;

  // Scores usually stay unscaled, and the exponent takes the scale. With `scales_first` they become logits
  // first.
  bool scales_first;
  float scale;
  float softcap;
  HeadsView mask;  // its columns are keys
  TableView<float> alibi_slopes;
  HeadsView sinks;  // only the head stride counts
  DropoutArgs dropout;
  bool has_fine_bias;  // the mask or the slopes have a finer type than q: see rounded_weights.h

  // Turns a score into a logit.
  constexpr float logit_unit() const { return scales_first ? 1.0F : scale; }

  // A query's index in tensors of the shape [batch, head, position], such as the softmax state.
  constexpr int64_t row_index(int first_index, int position, int head) const {
    return (int64_t{first_index} * heads + head) * batch.query_capacity + position;
  }
};

// A row's online softmax: the row max and the sum. Its weights are 2^((score - max) * logit unit * log2(e) +
// kLog2WeightScale), and add up to `sum`. The two stay apart because at logits of 1e9 one float can't hold
// both.
struct alignas(8) RowSums {
  float max;
  float sum;
};

// What backward needs of a row: its probabilities are 2^((score - max) * logit unit * log2(e) - log2_sum).
struct alignas(8) SoftmaxState {
  float max;
  float log2_sum;
};

struct ForwardArgs {
  AttentionArgs inputs;
  HeadsView out, lse;
  void* out_residual;
  SoftmaxState* softmax_state;
  int64_t state_batch_stride;

  // The scheduler's head index is divided by these in turn, and what is left is the sequence.
  ForwardScheduler order;
  Divisor value_tiles, kv_splits, key_heads;
  // K and V can be read with 16-byte loads, and nothing but the window changes a score.
  bool has_interior_tiles;

  // With split-KV, for each of `partial_rows` rows in the order [batch, position, head]:
  float* partial_out;     // [split, row, partial_pitch], not yet divided by the sum
  RowSums* partial_sums;  // [split, row]
  int partial_rows, partial_pitch;
};

}  // namespace hipattn::kernels
