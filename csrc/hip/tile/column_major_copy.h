// Fills an LdsTile from a column-major source with aligned columns, whose rows all exist. Each of a thread's
// chunks runs down one column, and neighbouring lanes take neighbouring columns.
#pragma once

#include "hip/tile/elements.h"

namespace hipattn::kernels {

template <class Tile, int Threads>
class ColumnMajorCopy {
  static constexpr DType kType = Tile::kType;
  static constexpr int kLength = kChunkLength<kType>;
  static constexpr unsigned kTileChunks = Tile::kRows / kLength * Tile::kColumns;

 public:
  static constexpr int kChunks = ceil_div<int>(kTileChunks, Threads);  // of each thread

  static HIPATTN_DEVICE bool takes(const Element<kType>* first, int64_t row_stride, int64_t column_stride) {
    return row_stride == 1 && column_stride % kLength == 0 &&
           reinterpret_cast<uintptr_t>(first) % kChunkBytes == 0;
  }

  // For a thread's chunk `index`.
  HIPATTN_DEVICE ColumnMajorCopy(unsigned thread, int index) {
    // Spare threads repeat the last chunk.
    const unsigned chunk = min_of(index * Threads + thread % Threads, kTileChunks - 1);
    row_ = static_cast<int>(chunk / Tile::kColumns) * kLength;
    column_ = static_cast<int>(chunk % Tile::kColumns);
  }

  // Columns past the end repeat the last one's load, and are stored as zeros.
  HIPATTN_DEVICE Chunk<kType> load(const Element<kType>* first, int64_t column_stride, int columns) const {
    return Chunk<kType>::load(first + static_cast<unsigned>(min_of(column_, columns - 1)) * column_stride +
                              row_);
  }

  HIPATTN_DEVICE void store(const Tile& tile, Chunk<kType> chunk, int columns) const {
    HIPATTN_UNROLL
    for (int w = 0; w < Chunk<kType>::kWords; ++w) chunk.word[w] &= column_ < columns ? ~0U : 0;
    if constexpr (Tile::kTransposed) chunk.store(tile.transposed(row_, column_));
    if constexpr (Tile::kRowMajor) {
      HIPATTN_UNROLL
      for (int r = 0; r < kLength; ++r) *tile.row_major(row_ + r, column_) = chunk[r];
    }
  }

 private:
  int row_, column_;
};

}  // namespace hipattn::kernels
