// What the host passes to the kernels that train the indexer. hipattn/indexer_training.h has the formulas.
#pragma once

#include "hip/indexer/args.h"

namespace hipattn::kernels {

// [batch, group, row], and then contiguous columns if it has any. The data of an unwanted result is null.
struct RowResults {
  void* data;
  int64_t stride[3];
  DType dtype;
  bool is_aligned;  // each row starts on a 16-byte boundary

  constexpr int64_t offset(int batch, int group, int row) const {
    return batch * stride[0] + group * stride[1] + row * stride[2];
  }
};

// A slot is a place in a row of scores: a key, or an entry of the token's list.
struct IndexerGradientArgs {
  Strided<4> q;
  Strided<3> k, weights;
  Strided<2> k_scale;
  Strided<3> indices, grad;  // [batch, token, slot]. Without `grad`, the listed scores are computed.
  Visibility visibility;
  int heads, head_size, slots;
  float scale;

  bool holds_heads;  // a workgroup's rows are heads, and not slots
  // A workgroup's index is, from its fastest digit: slice of the head size, tile of rows, group, batch.
  // Group g takes the tokens `tokens.start` + g, then that + `groups`, and so on.
  Divisor slices, tiles, groups;
  IndexRange tokens;

  RowResults products;  // q's gradient, or f32 terms of k's
  RowResults sums;      // the weights' gradient, or the listed scores
};

struct IndexerKeySumArgs {
  const float* terms;  // [batch, term, key, column], dense
  int term_count, keys;
  Divisor head_size, tiles;
  RowResults out;  // with one group
};

struct IndexerKeyScatterArgs {
  const float* terms;  // [batch, entry, column], dense
  Strided<3> indices;
  int first_token;
  int entries;  // of a batch: the slots of the window's tokens, one token after another
  Divisor slots;
  int keys, head_size;
  Divisor owners;  // the workgroups of a batch
  float* sums;     // [batch, key, column], dense
};

}  // namespace hipattn::kernels
