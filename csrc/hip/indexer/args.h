// What the host passes to the indexer's kernels. hipattn/indexer.h says what the options mean.
#pragma once

#include "hip/tile/divisor.h"
#include "hip/tile/layout.h"

namespace hipattn::kernels {

// The data of an absent tensor is null.
template <int Rank>
struct Strided {
  const void* data;
  int64_t stride[Rank];
  DType dtype;
  Access access;

  constexpr int64_t offset(int first, int second) const { return first * stride[0] + second * stride[1]; }

  template <class Value>
  constexpr const Value* address(int first, int second) const {
    return static_cast<const Value*>(data) + offset(first, second);
  }
};

// Of keys, or of tokens.
struct IndexRange {
  int start, end;  // never reversed

  constexpr bool holds(int index) const { return index >= start && index < end; }
  constexpr bool meets(int first, int count) const {
    return max_of(start, first) < min_of(end, first + count);
  }
  // The shortest range that holds both.
  constexpr IndexRange spanning(IndexRange other) const {
    if (start == end) return other;
    return other.start == other.end ? *this : IndexRange{min_of(start, other.start), max_of(end, other.end)};
  }
};

// Which keys each token sees.
struct Visibility {
  Strided<2> k_start, k_end, positions;  // [batch, token]
  int64_t pos0, ratio;
  int keys;  // that k or the block table holds
  bool causal;

  constexpr IndexRange of(int batch, int token) const {
    int64_t end = keys;
    if (causal) {
      const int64_t position = pos0 + token + (positions.data ? *positions.address<int32_t>(batch, 0) : 0);
      end = min_of(end, (position + 1) / ratio);
    }
    if (k_end.data) end = min_of<int64_t>(end, *k_end.address<int32_t>(batch, token));
    const auto last = static_cast<int>(max_of<int64_t>(end, 0));
    return {k_start.data ? clamp_to(*k_start.address<int32_t>(batch, token), 0, last) : 0, last};
  }
};

// The rows that one launch covers: the same tokens of some consecutive batches.
struct RowWindow {
  int first_batch, first_token;
  Divisor tokens;
};

struct KeyPlace {
  int page, slot;  // the page is the table's, and need not exist
};

// Dense keys are paged too: batch b is page b, and there is no table.
struct KeyArgs {
  Strided<3> k;            // [page, slot, depth]
  Strided<2> k_scale;      // [page, slot]
  Strided<2> block_table;  // [batch, page of the sequence]
  Divisor page_size;
  int pages;
  // These two are tested together, in one load, which is scalar only from the start of a word.
  bool is_packed;          // k is [page, row, byte], and holds the scales too: see packed_keys.h
  bool is_shuffled;        // see shuffled_pages.h
  bool has_aligned_words;  // each key, or each piece of a packed one, is contiguous from a 4-byte boundary
  Divisor packed_row;      // the bytes of a row, with either
  int packed_scales_at;    // the bytes of a page's keys

  constexpr bool is_paged() const { return block_table.data != nullptr; }
  constexpr KeyPlace place_of(int batch, int key) const {
    if (!is_paged()) return {batch, key};
    const int entry = page_size.quotient(key);
    return {*block_table.address<int32_t>(batch, entry), key - entry * page_size.value};
  }
  constexpr bool has_page(int page) const {
    return static_cast<unsigned>(page) < static_cast<unsigned>(pages);
  }
};

struct IndexerScoresArgs {
  Strided<4> q;
  Strided<3> weights;
  KeyArgs keys;
  Visibility visibility;
  RowWindow rows;
  int heads, head_size;
  bool has_whole_rows;  // q's rows suit ConvertingLoader::begin_whole
  float scale;

  float* out;  // the window's first row
  int64_t out_batch_stride, out_token_stride;
  int out_keys;
  bool writes_hidden_tiles;

  int workgroup_tokens;
  Divisor token_groups;  // of a batch
  int first_tail_group;  // of all batches. It and each later group are cut into kTailParts.
  Divisor key_splits;    // split s takes the tiles of keys s, s + key_splits, and so on
  Divisor padded_heads;  // to whole steps, for a pipelined kernel
};

// Cut into parts that each keep their best `topk`, a row of `keys` keys becomes one of this many.
constexpr int kept_by_parts(int keys, const Divisor& part_keys, int topk) {
  return part_keys.quotient(keys) * topk + min_of(part_keys.remainder(keys), topk);
}

// The window's rows, one after another.
struct ScoreRows {
  float* scores;
  int32_t* keys;  // each score's, in rising order. Null where a score's place is its key.
  int64_t stride;
};

struct IndexerSelectArgs {
  ScoreRows source;
  Visibility visibility;
  RowWindow rows;
  int topk;

  int level;          // the launches that have shortened the rows already
  Divisor part_keys;  // at least topk
  Divisor parts;      // of a row, in this launch
  ScoreRows kept;     // for the next launch. Null in the last, which writes `out`.

  int32_t* out;  // [batch, token, topk], whole
  int64_t out_batch_stride, out_token_stride;
  bool sorts;
};

struct IndexerPageCheckArgs {
  KeyArgs keys;
  Visibility visibility;   // whose `keys` may be more than table_capacity
  int64_t table_capacity;  // the keys that a row of the table has entries for
  int scored_keys, tokens;
  Divisor parts;  // of a row of the table

  int32_t* out;  // [batch, token, column], whole: the bits of scores, or lists
  int64_t out_batch_stride, out_token_stride;
  int out_columns;
  bool holds_lists;
};

}  // namespace hipattn::kernels
