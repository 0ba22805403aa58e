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

// [batch, head, row block, key block], a byte for each block of `rows` queries and `keys` keys.
struct BlockView {
  const uint8_t* data;
  int64_t batch_stride, head_stride, row_stride, column_stride;
  Divisor rows, keys;

  constexpr uint8_t at(unsigned batch, unsigned head, unsigned row_block, unsigned key_block) const {
    return data[batch * batch_stride + head * head_stride + row_block * row_stride +
                key_block * column_stride];
  }
  constexpr uint8_t holding(int batch, int head, int query, int key) const {
    return at(batch, head, rows.quotient(query), keys.quotient(key));
  }
};

// Each head's tiles, from the heaviest: see tile_order.h. For always_inline, see ForwardScheduler.
struct TileOrder {
  const int32_t* tiles;  // null for the usual order
  int batch_stride, head_stride;

  [[gnu::always_inline]] constexpr int at(int batch, int head, int rank, int usual) const {
    return tiles == nullptr ? usual : tiles[batch * batch_stride + head * head_stride + rank];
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

// One side of a sequence: `span` positions from `first`, of which the first `length` are not padding.
struct Tokens {
  int batch, first, span, length;
};

struct Sequence {
  int index;
  Tokens queries, keys;
  int diagonal;  // query i stands at key i + diagonal
  // Its length or its row lies outside the cache. It then has no keys, and its results must be NaN.
  bool is_invalid;
};

struct DropoutArgs {
  TableView<int64_t> seed;  // null without dropout
  uint32_t threshold;       // a weight is kept if its random word passes this
  float keep_scale;
  uint32_t first_head, heads_per_sequence;  // number the batch's heads, for their random words
};

// What a call does to the scores of every tile. They are the high bits of TileFlags.
enum ScoreRule : uint32_t {
  // Scores usually stay unscaled, and the exponent takes the scale. With this they become logits first.
  kScalesFirst = 1 << 8,
  kSoftcap = 1 << 9,
  kAlibi = 1 << 10,
  kDrops = 1 << 11,
  kFineBias = 1 << 12,  // the mask or the slopes have a finer type than q: see rounded_weights.h
};

// Up to here, a softcap may take tanh from one exponential: see cap_moderately.
inline constexpr float kModerateSoftcap = 128;

// In bytes, from one query of a MaskTile to the next. It is 0 for a tile that needs no LDS.
constexpr int mask_tile_pitch(Family family, int keys, bool keys_are_rows) {
  if (family == Family::nvidia) return 2 * keys + kChunkBytes;
  return keys_are_rows ? 2 * keys : 0;
}

// Of a KeyOffsets.
constexpr int key_offsets_bytes(int keys) { return 4 * keys * int{sizeof(int64_t)}; }

struct AttentionArgs {
  HeadsView q, k, v;
  BatchArgs batch;
  int heads;
  Divisor group;  // query heads that share the rows of a tile: all those of a key head, or 1
  int head_size, value_size;

  int window_left, window_right;  // a side without a limit is wider than any sequence
  bool top_left;

  float scale;
  float softcap;
  HeadsView mask;  // its columns are keys
  TableView<float> alibi_slopes;
  HeadsView sinks;  // only the head stride counts
  DropoutArgs dropout;
  // A MaskTile can prefetch `mask`: it is bool or of q's type, in whole, aligned pieces, and the same for the
  // heads of a tile.
  bool mask_has_pieces;
  uint32_t rules;          // ScoreRules
  Divisor unpacked_heads;  // the groups that share a key head
  float cap_exponent;      // turns a score into the exponent of cap_moderately
  BlockView block_mask, mask_map;
  TableView<float> k_descale, v_descale;

  constexpr bool has(ScoreRule rule) const { return (rules & rule) != 0; }
  // For always_inline, see ForwardScheduler.
  [[gnu::always_inline]] constexpr bool has_masks() const {
    return mask.data != nullptr || block_mask.data != nullptr;
  }
  [[gnu::always_inline]] constexpr bool counts_keys_from_start() const { return has_masks() || has(kDrops); }
  // Turns a score into a logit.
  constexpr float logit_unit() const { return has(kScalesFirst) ? 1.0F : scale; }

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

// What work_list.h writes for each sequence.
struct alignas(8) SequenceWork {
  Sequence sequence;
  Divisor splits;
  int first_piece, pieces;
  int64_t first_partial;  // its first row of partial results, if it is split
};

// One tile of a sequence's rows and one split of its keys, which a workgroup takes for each key head.
struct alignas(16) Piece {
  int sequence;  // an index of WorkList::sequences, or -1 for no work
  int tile, split;
};

struct WorkList {
  SequenceWork* sequences;  // null in a call whose work follows from its shapes
  Piece* pieces;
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
  TileOrder by_work;
  // It takes the place of `order` and `kv_splits`. A workgroup's index then leaves its piece.
  WorkList list;
  // K and V can be read with 16-byte loads, and the kernel either finds its plain tiles or has no others.
  bool has_interior_tiles;

  // With split-KV, for each of `partial_rows` rows in the order [batch, position, head]. With a work list,
  // each sequence that is split has such arrays of its own.
  float* partial_out;     // [split, row, partial_pitch], not yet divided by the sum
  RowSums* partial_sums;  // [split, row]
  int partial_rows, partial_pitch;
};

}  // namespace hipattn::kernels
