// What the host passes to sparse attention's kernels. hipattn/sparse_attention.h says what the tensors mean.
#pragma once

#include "hip/attention/args.h"

namespace hipattn::kernels {

// A cache, and the keys of it that each token takes.
struct KeyListArgs {
  HeadsView k;  // its batch is a page, if it is paged
  // The indices [batch, token, entry], or the block table, whose token stride is 0.
  const int32_t* entries;
  int64_t batch_stride, token_stride, entry_stride;
  TableView<int32_t> lengths;  // [batch, token]
  int count;                   // the positions of a list
  int limit;                   // the entries under this exist
  Divisor page_size;           // more than any index, without pages
  bool has_whole_chunks;
};

// The pieces of one sequence, in a call that deals its work by the lengths.
struct alignas(8) SequencePieces {
  int first, count;
};

// A unit is the query rows that share a list and a key head: a token's group of heads, or with a block table
// those of all a sequence's tokens.
struct SparseArgs {
  HeadsView q, v, sinks;  // v is absent if the values are the keys' first columns
  KeyListArgs lists[2];
  int list_count;
  int head_size, value_size;
  int batch, heads;
  int unit_rows;
  Divisor group, key_heads;
  Divisor lists_in_batch;  // its tokens, or 1 with a block table
  int tokens;
  float scale;
  bool is_paged, has_block_table, is_causal, skips_past_end;

  // A piece is a list, or one split of it. Workgroups take the row tiles and key heads of a piece in turn.
  Divisor row_tiles, xcds;
  int pieces;
};

// A row's softmax over some of its keys. `sums.max` is only near the largest logit: see LazySoftmax.
struct alignas(16) SparseRowSums {
  RowSums sums;
  float largest_logit;
};

struct SparseForwardArgs {
  SparseArgs inputs;
  HeadsView out, lse, max_logits;
  bool has_flash_mla_lse;
  void* out_residual;
  SoftmaxState* softmax_state;  // [batch, token, head]

  Divisor splits;                   // of each list. With a block table, the most that one gets.
  int fewest_keys;                  // of a split
  int shares;                       // with a block table, into which all the keys are divided
  SequencePieces* sequence_pieces;  // [batch], where the splits follow the lengths
  // For the rows [piece, key head, row of the unit].
  float* partial_out;  // [rows, partial_pitch], not yet divided by the sum
  SparseRowSums* partial_sums;
  int partial_pitch;
};

inline constexpr int kSparseMergeThreads = 128;

}  // namespace hipattn::kernels
