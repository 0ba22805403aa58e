// Streams rows of a matrix into SwizzledTiles with all of a workgroup's wavefronts. A wavefront takes a few
// parts of 8 rows x 64 columns, one at a time, so that a pipeline can place each between its matrix
// instructions:
//
//   loader.fetch(part, rows, tile);   // on gfx950 straight to the tile, which must be free by now
//   loader.store(part, tile);         // elsewhere from registers, and only now need the tile be free
//   await_lds_loads();
//   if (!has whole chunks) loader.gather(source, tile);
//   workgroup_sync();
#pragma once

#include "hip/arch/bounded_buffer.h"
#include "hip/tile/swizzled_tile.h"

namespace hipattn::kernels {

// Whether rows can be read through `rows_in_buffer`. They must not overlap, as the buffer's end hides the
// rest.
template <DType Type>
HIPATTN_DEVICE bool fits_buffer(Access access, int64_t row_stride, int columns) {
  return access == Access::chunks && columns % kChunkLength<Type> == 0 && row_stride >= columns &&
         row_stride <= kMaxWholeRowStride;
}

// The first `rows` rows from `first`, from none to a tile's. Later ones read as zeros.
template <DType Type>
HIPATTN_DEVICE BoundedBuffer rows_in_buffer(const Element<Type>* first, uint32_t row_stride, int rows) {
  return {first, rows * row_stride * element_bytes(Type)};
}

template <class Tile, int Waves>
class SwizzledLoader {
  static constexpr DType kType = Tile::kType;
  static constexpr int kLength = kChunkLength<kType>;
  static constexpr int kPartRows = 8;
  static constexpr int kPartsInPanel = Tile::kRows / kPartRows;
  static_assert(Tile::kBytes % (Waves * kLdsLoadBytes) == 0);
  static_assert(Tile::kRows * kMaxWholeRowStride * element_bytes(kType) < kAbsent);

 public:
  // Of each wavefront.
  static constexpr int kParts = Tile::kBytes / kLdsLoadBytes / Waves;

  // Columns from `columns` on read as zeros.
  HIPATTN_DEVICE SwizzledLoader(uint32_t row_stride, int columns)
      : wave_(static_cast<int>(static_cast<unsigned>(wave_index()) % Waves)) {
    HIPATTN_UNROLL
    for (int part = 0; part < kParts; ++part) {
      const Place own = place(part, lane_index());
      offsets_[part] =
          own.column < columns ? (own.row * row_stride + own.column) * element_bytes(kType) : kAbsent;
    }
  }

  HIPATTN_DEVICE void fetch(int part, const BoundedBuffer& rows, const Tile& tile) {
    if constexpr (kLoadsToLds) {
      rows.load_to_lds(offsets_[part], tile.data(), (part * Waves + wave_) * kLdsLoadBytes);
    } else {
      chunks_[part] = rows.load<Chunk<kType>>(offsets_[part]);
    }
  }

  HIPATTN_DEVICE void store(int part, const Tile& tile) const {
    if constexpr (!kLoadsToLds)
      chunks_[part].store(tile.data() + thread_index() * kLength + part * Waves * kPartLength);
  }

  // From a TileSource of any layout. A lane writes what it would have fetched, so this may follow a fetch of
  // no rows without a barrier.
  template <class Source>
  HIPATTN_DEVICE void gather(const Source& source, const Tile& tile) const {
    const int lane = recomputed(lane_index());
    HIPATTN_NO_UNROLL
    for (int part = 0; part < kParts; ++part) {
      const Place own = place(part, lane);
      source.gather(own.row, own.column).store(start(part, tile) + lane * kLength);
    }
  }

 private:
  static constexpr int kPartLength = kPartRows * Tile::kPanelColumns;

  struct Place {
    int row, column;
  };

  HIPATTN_DEVICE Place place(int part, int lane) const {
    const auto index = static_cast<unsigned>(part * Waves + wave_);
    const int row = static_cast<int>(index % kPartsInPanel) * kPartRows + lane / 8;
    return {row, static_cast<int>(index / kPartsInPanel) * Tile::kPanelColumns +
                     (lane % 8 * kLength ^ Tile::swizzle(row))};
  }
  HIPATTN_DEVICE Element<kType>* start(int part, const Tile& tile) const {
    return tile.data() + wave_ * kPartLength + part * Waves * kPartLength;
  }

  int wave_;
  uint32_t offsets_[kParts];
  Chunk<kType> chunks_[kLoadsToLds ? 1 : kParts] = {};
};

}  // namespace hipattn::kernels
