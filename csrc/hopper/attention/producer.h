// How the producer warpgroup of Hopper's attention kernels fills a slot's tile: by the TMA where it can,
// and else by chunks, words or elements. All give the same bits.
#pragma once

#include "hip/attention/key_tile.h"
#include "hip/attention/query_tile.h"
#include "hip/tile/tile_loader.h"
#include "hopper/attention/args.h"
#include "hopper/common/gather_tile.h"
#include "hopper/common/line_copy.h"
#include "hopper/common/ring.h"

namespace hipattn::kernels {

// A tile's rows, from a sequence's `position` and from `head`.
struct TilePlace {
  const Tokens& tokens;
  int capacity;  // the positions that the tensor has
  int position, head;
  bool packs_heads;
  bool is_whole;

  // The TMA would read on into padding, or the next sequence.
  HIPATTN_DEVICE bool suits_tma(const TensorMap& map) const {
    return map.exists && (is_whole || tokens.first + tokens.length == capacity);
  }
  // A transposed box must also start on a chunk.
  HIPATTN_DEVICE bool suits_tma(const TensorMap& map, bool is_transposed) const {
    return suits_tma(map) && (!is_transposed || tokens.first % (kChunkBytes / 2) == 0);
  }
};

template <int Rows>
HIPATTN_DEVICE TilePlace place_of(const AttentionArgs& args, const QueryTile<Rows>& tile) {
  const QueryRow first = tile.at(0);
  return {tile.sequence().queries, args.batch.query_capacity, first.position, first.head,
          args.group.value > 1,    tile.real_rows() >= Rows};
}

template <int Rows>
HIPATTN_DEVICE TilePlace place_of(const AttentionArgs& args, const KeyTile<Rows>& tile) {
  return {tile.sequence().keys,    args.batch.key_capacity, tile.key_at(0), tile.key_head(), false,
          tile.real_rows() >= Rows};
}

// A wave waits for its words before it can align them. So for a stream of tiles, the waves take whole ones in
// turn.
enum class Pace { one_tile, stream };

// Each of its threads has `Registers`.
template <int Registers>
class Producer {
 public:
  // Inside Ring::fill. `source_in(view)` gives the same rows as a TileSource.
  template <Pace Wanted, class Tile, class SourceIn>
  HIPATTN_DEVICE void begin(const Tile& tile, const Mbarrier& filled, const TensorMap& map,
                            const HeadsView& view, const TilePlace& place, const SourceIn& source_in) {
    if (HIPATTN_RARELY(!place.suits_tma(map))) {
      // Or else all that follows from its strides is computed ahead of the loops, and spills.
      const auto& unknown =
          *reinterpret_cast<const HeadsView*>(reinterpret_cast<const char*>(&view) + recomputed(0));
      begin_by_threads<Wanted>(tile, source_in(unknown), unknown.position_stride, place.packs_heads);
    } else if (wave_ == 0) {
      begin_boxes<false>(tile, filled, map, place);
    }
  }

  // The same, for a map that `is_transposed`.
  template <Pace Wanted, class Tile, class SourceIn>
  HIPATTN_DEVICE void begin_transposed(const Tile& tile, const Mbarrier& filled, const TensorMap& map,
                                       const HeadsView& view, const TilePlace& place,
                                       const SourceIn& source_in) {
    if (place.suits_tma(map, true)) {
      if (wave_ == 0) begin_boxes<true>(tile, filled, map, place);
      return;
    }
    const auto source = source_in(view);
    begin_words<Wanted>(tile, {source.row_address(0), source.column_stride, source.columns, source.rows});
  }

 private:
  template <Pace Wanted, class Tile, class Source>
  HIPATTN_DEVICE void begin_by_threads(const Tile& tile, Source source, int64_t position_stride,
                                       bool packs_heads) {
    source.rows = recomputed(source.rows);
    source.columns = recomputed(source.columns);
    if (source.has_whole_chunks(Tile::kColumns)) {
      TileLoader<Tile, kGroupThreads>().begin_chunks(tile, source);
    } else if (source.column_stride == 1 && !packs_heads) {
      begin_words<Wanted>(tile, {source.row_address(0), position_stride, source.rows, source.columns});
    } else {
      gather_tile<kGroupThreads, Registers >= 100 ? 4 : Registers >= 56 ? 2 : 1>(tile, source);
    }
  }

  template <Pace Wanted, class Tile>
  HIPATTN_DEVICE void begin_words(const Tile& tile, const Lines& lines) {
    using Copy = WordCopy<Tile, Wanted == Pace::stream ? Tile::kRows : Tile::kRows / kGroupWaves>;
    if (Wanted == Pace::stream && ++turn_ % kGroupWaves != wave_) return;
    const int first = Wanted == Pace::stream ? 0 : static_cast<int>(wave_) * Tile::kRows / kGroupWaves;
    Copy::begin(tile, lines, first);
    if (!Copy::leaves_ends(lines)) return;
    const auto ends = Copy::read_ends(lines, first);
    wait_for_copies();
    Copy::finish(tile, lines, first, ends);
  }

  template <bool Transposed, class Tile>
  static HIPATTN_DEVICE void begin_boxes(const Tile& tile, const Mbarrier& filled, const TensorMap& map,
                                         const TilePlace& place) {
    if (is_elected()) {
      filled.expect_bytes(Tile::kBytes);
      HIPATTN_UNROLL
      for (int column = 0; column < Tile::kColumns; column += kPanelColumns<Tile::kType>) {
        const int position = place.tokens.first + place.position;
        filled.copy_box(tile.row_major(0, column), map.opaque, Transposed ? position + column : column,
                        map.has_heads ? place.head : 0, Transposed ? 0 : position,
                        map.has_batches ? place.tokens.batch : 0);
      }
    }
    wave_sync();
  }

  unsigned wave_ = wave_index();
  unsigned turn_ = 0;
};

}  // namespace hipattn::kernels
