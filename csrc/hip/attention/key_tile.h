// A workgroup's key rows, for the kernel that owns keys and streams queries. It mirrors QueryTile.
#pragma once

#include "hip/attention/masking.h"
#include "hip/attention/token_rows.h"

namespace hipattn::kernels {

template <int Rows>
class KeyTile {
 public:
  static constexpr bool kOwnsKeys = true;
  static constexpr int kRows = Rows;

  // `tile` counts through one sequence, or through all of a packed batch.
  HIPATTN_DEVICE KeyTile(const AttentionArgs& args, int sequence, int key_head, int tile)
      : args_(args), key_head_(key_head) {
    const BatchArgs& batch = args.batch;
    TileOfSequence place{sequence, tile};
    if (batch.offsets_k.data != nullptr) {
      place = find_packed_tile<Rows>(batch.offsets_k, batch.sequences, batch.key_capacity, 1, tile);
    }
    sequence_ = sequence_at(args, place.sequence);
    first_key_ = place.tile * Rows;
  }

  HIPATTN_DEVICE const Sequence& sequence() const { return sequence_; }
  HIPATTN_DEVICE int key_head() const { return key_head_; }
  static HIPATTN_DEVICE Range heads(int streamed_head) { return {streamed_head, streamed_head + 1}; }
  HIPATTN_DEVICE int key_at(int row) const { return first_key_ + row; }

  HIPATTN_DEVICE int real_rows() const { return sequence_.keys.length - first_key_; }
  HIPATTN_DEVICE int written_rows() const { return sequence_.keys.span - first_key_; }

  HIPATTN_DEVICE int64_t offset_in(const HeadsView& view, int row) const {
    return view.offset(sequence_.keys.batch, sequence_.keys.first + key_at(row), key_head_);
  }

  template <DType Type>
  HIPATTN_DEVICE auto source(const HeadsView& view, int first_column, int columns) const {
    return TokenRows<Type>(args_.batch, view, sequence_.keys, key_head_, first_column, columns)
        .source(first_key_);
  }

  // Of the real ones among `rows`.
  HIPATTN_DEVICE Range positions(Range rows) const {
    if (rows.begin >= real_rows()) return {0, 0};
    return {key_at(rows.begin), last_key(rows.begin, rows.size()) + 1};
  }

  // The queries that see any, or each, of `count` rows from `first`.
  HIPATTN_DEVICE Range visible_to_any(int first, int count) const {
    if (first >= real_rows()) return {0, 0};
    return queries_seeing(args_, sequence_, key_at(first), last_key(first, count));
  }
  HIPATTN_DEVICE Range visible_to_all(int first, int count) const {
    if (first >= real_rows()) return {0, 0};
    return queries_seeing(args_, sequence_, last_key(first, count), key_at(first));
  }

 private:
  HIPATTN_DEVICE int last_key(int first, int count) const {
    return key_at(min_of(first + count, real_rows()) - 1);
  }

  const AttentionArgs& args_;
  Sequence sequence_{};
  int key_head_;
  int first_key_;
};

// A wavefront's rows of a KeyTile, by one head's queries from `first_query`. See masking.h.
template <class Scores>
class KeysByQueries {
 public:
  static constexpr bool kOwnsKeys = true;

  template <class Tile>
  HIPATTN_DEVICE KeysByQueries(const AttentionArgs& args, const Tile& tile, int first_row, int first_query,
                               int head)
      : first_key_(recomputed(tile.key_at(first_row + Scores::row(0)))),
        first_query_(recomputed(first_query + Scores::column(0))),
        head_(head) {
    HIPATTN_UNROLL
    for (int r = 0; r < Scores::kRowSlots; ++r) {
      queries_[r] = queries_seeing(args, tile.sequence(), key(r, 0), key(r, 0));
    }
  }

  HIPATTN_DEVICE int query(int /*r*/, int c) const { return first_query_ + Scores::past_first_column(c); }
  HIPATTN_DEVICE int head(int /*r*/, int /*c*/) const { return head_; }
  HIPATTN_DEVICE int key(int r, int /*c*/) const { return first_key_ + Scores::past_first_row(r); }
  HIPATTN_DEVICE bool is_visible(int r, int c) const { return queries_[r].contains(query(r, c)); }

 private:
  Range queries_[Scores::kRowSlots];
  int first_key_, first_query_, head_;
};

template <class Owned, class Scores>
using PlaceIn = Choose<Owned::kOwnsKeys, KeysByQueries<Scores>, QueriesByKeys<Scores>>;

}  // namespace hipattn::kernels
