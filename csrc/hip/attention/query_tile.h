// A workgroup's query rows. The query heads that share a key head are packed as rows, head fastest, so that
// they read each key tile once, and a single query still fills a tile. Long calls whose masks differ by head
// unpack them, so that a tile skips all that its own head hides.
#pragma once

#include "hip/attention/sequence.h"
#include "hip/tile/tile_source.h"

namespace hipattn::kernels {

struct QueryRow {
  int position, head;
};

template <int Rows>
class QueryTile {
 public:
  static constexpr bool kOwnsKeys = false;
  static constexpr int kRows = Rows;

  struct Found {
    Sequence sequence;
    int tile;  // within it
  };

  // `tile` counts through one sequence, or through all of a packed batch.
  static HIPATTN_DEVICE Found find(const AttentionArgs& args, int sequence, int tile) {
    const BatchArgs& batch = args.batch;
    TileOfSequence place{sequence, tile};
    if (batch.offsets_q.data != nullptr) {
      place = find_packed_tile<Rows>(batch.offsets_q, batch.sequences, batch.query_capacity, args.group.value,
                                     tile);
    }
    return {from_first_seen_key(args, sequence_at(args, place.sequence)), place.tile};
  }

  HIPATTN_DEVICE QueryTile(const AttentionArgs& args, const Found& found, int group)
      : args_(args), sequence_(found.sequence), group_(group), first_row_(found.tile * Rows) {}
  HIPATTN_DEVICE QueryTile(const AttentionArgs& args, int sequence, int group, int tile)
      : QueryTile(args, find(args, sequence, tile), group) {}

  HIPATTN_DEVICE const Sequence& sequence() const { return sequence_; }
  HIPATTN_DEVICE int key_head() const { return args_.unpacked_heads.quotient(group_); }
  HIPATTN_DEVICE Range heads(int /*streamed_head*/ = 0) const {
    return {group_ * args_.group.value, (group_ + 1) * args_.group.value};
  }

  // From the tile's first row on: the rows that are queries, and those that have an output, padding included.
  HIPATTN_DEVICE int real_rows() const { return sequence_.queries.length * args_.group.value - first_row_; }
  HIPATTN_DEVICE int written_rows() const { return sequence_.queries.span * args_.group.value - first_row_; }

  HIPATTN_DEVICE QueryRow at(int row) const {
    int position = first_row_ + row;
    const int member = args_.group.take_from(position);
    return {position, group_ * args_.group.value + member};
  }

  HIPATTN_DEVICE int64_t offset_in(const HeadsView& view, int row) const {
    const QueryRow query = at(row);
    return view.offset(sequence_.queries.batch, sequence_.queries.first + query.position, query.head);
  }

  template <DType Type>
  HIPATTN_DEVICE auto source(const HeadsView& view, int first_column, int columns) const {
    const auto* data = static_cast<const Element<Type>*>(view.data) +
                       view.offset(sequence_.queries.batch, sequence_.queries.first, 0) +
                       first_column * view.column_stride;
    return tile_source<Type, false>(
        [this, &view, data](int row) HIPATTN_LAMBDA {
          const QueryRow query = at(row);
          return data + view.offset(0, query.position, query.head);
        },
        real_rows(), columns - first_column, view.column_stride, view.access);
  }

  // Of the real ones among `rows`.
  HIPATTN_DEVICE Range positions(Range rows) const {
    if (rows.begin >= real_rows()) return {0, 0};
    return {at(rows.begin).position, last_position(rows.begin, rows.size()) + 1};
  }

  // The keys that any, or that each, of `count` rows from `first` sees.
  HIPATTN_DEVICE Range visible_to_any(int first, int count) const {
    if (first >= real_rows()) return {0, 0};
    return keys_seen_by(args_, sequence_, at(first).position, last_position(first, count));
  }
  HIPATTN_DEVICE Range visible_to_all(int first, int count) const {
    if (first >= real_rows()) return {0, 0};
    return keys_seen_by(args_, sequence_, last_position(first, count), at(first).position);
  }

 private:
  HIPATTN_DEVICE int last_position(int first, int count) const {
    return at(min_of(first + count, real_rows()) - 1).position;
  }

  const AttentionArgs& args_;
  Sequence sequence_;
  int group_;
  int first_row_;
};

}  // namespace hipattn::kernels
