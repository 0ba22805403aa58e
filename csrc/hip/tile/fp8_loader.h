// A TileLoader for fp8 codes, which it widens into a 16-bit tile.
#pragma once

#include "hip/tile/chunk_grid.h"
#include "hip/tile/fp8.h"

namespace hipattn::kernels {

// It holds the codes of `Passes` passes down the rows.
template <class Tile, int Threads, int Passes = ChunkGrid<Tile, Threads>::kRowPasses>
class Fp8Loader : ChunkGrid<Tile, Threads> {
  using Grid = ChunkGrid<Tile, Threads>;
  using Grid::column_in, Grid::takes_part, Grid::thread_;
  using Grid::kGroup, Grid::kPassRows, Grid::kColumnPasses;
  using Codes = Fp8Run<8>;

 public:
  template <class Source>
  HIPATTN_DEVICE void begin(const Tile& /*tile*/, const Source& source, int skipped_rows = 0) {
    thread_ = recomputed(thread_index());
    const bool is_whole = source.access == Access::chunks && source.columns % Codes::kLength == 0;
    fetch(source, skipped_rows, [&](const uint8_t* row, int column) HIPATTN_LAMBDA {
      return is_whole
                 ? Codes::load(row + column)
                 : gather(row + column * source.column_stride, source.column_stride, source.columns - column);
    });
  }

  template <class Source>
  HIPATTN_DEVICE void begin_chunks(const Tile& /*tile*/, const Source& source) {
    thread_ = recomputed(thread_index());
    fetch(source, 0, [](const uint8_t* row, int column) HIPATTN_LAMBDA { return Codes::load(row + column); });
  }

  HIPATTN_DEVICE void finish(const Tile& tile) const { store(tile); }

  HIPATTN_DEVICE void store(const Tile& tile, int skipped_rows = 0) const {
    if (format_ == DType::e4m3fn) {
      store_as<DType::e4m3fn>(tile, skipped_rows);
    } else {
      store_as<DType::e4m3fnuz>(tile, skipped_rows);
    }
  }

  // All of the tile at once, for a kernel that has no registers to leave codes in.
  template <class Source>
  HIPATTN_DEVICE void copy(const Tile& tile, const Source& source) {
    HIPATTN_NO_UNROLL
    for (int skipped = 0; skipped < Tile::kRows; skipped += Passes * kPassRows) {
      begin(tile, source, skipped);
      store(tile, skipped);
    }
  }

 private:
  // The first `count`, and then zeros.
  static HIPATTN_DEVICE Codes gather(const uint8_t* first, int64_t stride, int count) {
    uint64_t codes = 0;
    HIPATTN_NO_UNROLL
    for (int index = min_of(count, Codes::kLength) - 1; index >= 0; --index)
      codes = codes << 8 | first[index * stride];
    return bit_cast<Codes>(codes);
  }

  template <class Source, class Load>
  HIPATTN_DEVICE void fetch(const Source& source, int skipped_rows, const Load& load) {
    format_ = source.stored;
    HIPATTN_UNROLL
    for (int index = 0; index < Passes * kGroup; ++index) {
      const int row = skipped_rows + Grid::row_at(index);
      const bool exists = row < source.rows;
      const auto* start = exists ? reinterpret_cast<const uint8_t*>(source.row_address(row)) : nullptr;
      HIPATTN_UNROLL
      for (int c = 0; c < kColumnPasses; ++c) {
        Codes codes{};
        if (exists && takes_part(c) && column_in(c) < source.columns) codes = load(start, column_in(c));
        codes_[index / kGroup][c][index % kGroup] = codes;
      }
    }
  }

  template <DType Format>
  HIPATTN_DEVICE void store_as(const Tile& tile, int skipped_rows) const {
    HIPATTN_UNROLL
    for (int index = 0; index < Passes * kColumnPasses; ++index) {
      const int pass = index / kColumnPasses, c = index % kColumnPasses;
      Chunk<Tile::kType> chunks[kGroup];
      HIPATTN_UNROLL
      for (int w = 0; w < 4 * kGroup; ++w)
        chunks[w / 4].word[w % 4] =
            widen_pair<Tile::kType, Format>(codes_[pass][c][w / 4].word[w % 4 / 2], w % 2 == 1);
      if (takes_part(c))
        tile.store(skipped_rows + Grid::first_row() + pass * kPassRows, column_in(c), chunks);
    }
  }

  Codes codes_[Passes][kColumnPasses][kGroup] = {};
  DType format_ = DType::e4m3fn;
};

}  // namespace hipattn::kernels
