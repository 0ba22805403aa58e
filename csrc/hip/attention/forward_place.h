// Which rows, keys and columns a workgroup of the forward pass takes.
#pragma once

#include "hip/attention/query_tile.h"

namespace hipattn::kernels {

// One of the parts into which a sequence's keys are divided.
struct Split {
  int index;
  Divisor count;
  int64_t first_partial;  // this part's first row of partial results for the sequence
};

struct ForwardPlace {
  Sequence sequence;  // with no queries, if the workgroup has nothing to do
  int group, tile, value_tile;
  Split split;
};

// From the shapes. With `MayBeOrdered`, the tiles may start from the heaviest.
template <int Rows, bool MayBeOrdered>
HIPATTN_DEVICE ForwardPlace scheduled_place(const ForwardArgs& args, unsigned workgroup) {
  const TileScheduler::Place place = args.order.place_of(workgroup);
  if (place.head >= args.order.heads) return {};
  int index = place.head;
  const int value_tile = args.value_tiles.take_from(index);
  const int split = args.kv_splits.take_from(index);
  const int group = args.key_heads.take_from(index);
  const auto [sequence, tile] = QueryTile<Rows>::find(
      args.inputs, index,
      MayBeOrdered ? args.by_work.at(index, group, args.order.rank_of(place.tile), place.tile) : place.tile);
  const int64_t first_row =
      (int64_t{sequence.queries.batch} * args.inputs.batch.query_capacity + sequence.queries.first) *
      args.inputs.heads;
  return {sequence,
          group,
          tile,
          value_tile,
          {split, args.kv_splits, int64_t{split} * args.partial_rows + first_row}};
}

// From the work list. A piece's key heads run together, since a page often holds them side by side.
HIPATTN_DEVICE ForwardPlace listed_place(const ForwardArgs& args, unsigned workgroup) {
  auto index = static_cast<int>(workgroup);
  const int group = args.key_heads.take_from(index);
  const int value_tile = args.value_tiles.take_from(index);
  const Piece piece = args.list.pieces[index];
  if (piece.sequence < 0) return {};
  const SequenceWork work = args.list.sequences[piece.sequence];
  const int64_t rows = int64_t{work.sequence.queries.span} * args.inputs.heads;
  return {work.sequence,
          group,
          piece.tile,
          value_tile,
          {piece.split, work.splits, work.first_partial + piece.split * rows}};
}

}  // namespace hipattn::kernels
