// Fills a narrow row-major tile from a column-major source whose columns are aligned, and whose rows all
// exist. A thread loads chunks down the columns of one word, and transposes them. Unlike ElementCopy's, its
// loads stay in flight from `begin` to `finish`.
#pragma once

#include "hip/tile/lds_tile.h"

namespace hipattn::kernels {

template <class Tile, int Threads>
class ColumnMajorCopy {
  static constexpr DType kType = Tile::kType;
  static constexpr int kPerWord = Chunk<kType>::kPerWord;
  static constexpr int kLength = kChunkLength<kType>;
  static constexpr int kWords = Tile::kColumns / kPerWord;
  static constexpr int kRows = Tile::kRows * kWords / Threads;  // of each thread
  static constexpr int kChunks = max_of(kRows / kLength, 1);

 public:
  // The kernels of wider tiles have no VGPRs for it.
  static constexpr bool kFits = Threads % kWords == 0 && kRows > 0 && kRows <= 8 && kRows % kLength == 0;

  // Returns false, and does nothing, for any other layout.
  HIPATTN_DEVICE bool begin(const Element<kType>* first, int64_t row_stride, int64_t column_stride,
                            int columns) {
    if (columns <= 0 || row_stride != 1 || column_stride % kLength != 0 ||
        reinterpret_cast<uintptr_t>(first) % kChunkBytes != 0) {
      return false;
    }
    const int column = own_column();
    kept_ = column + kPerWord <= columns ? ~0U : column < columns ? 0xffff : 0;
    is_loading_ = true;
    // Columns past the end repeat the last one's load.
    HIPATTN_UNROLL
    for (int c = 0; c < kPerWord; ++c) {
      const Element<kType>* top = first + min_of(column + c, columns - 1) * column_stride + own_first_row();
      HIPATTN_UNROLL
      for (int index = 0; index < kChunks; ++index) chunks_[index][c] = Chunk<kType>::load(top + index * kLength);
    }
    return true;
  }

  HIPATTN_DEVICE void finish(const Tile& tile) {
    if (!is_loading_) return;
    is_loading_ = false;
    const auto first_row = static_cast<int>(own_first_row());
    const int column = own_column();
    HIPATTN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const uint32_t word = column_of(chunks_[r / kLength], r % kLength).word[0];
      Run<kType, kPerWord>{{word & kept_}}.store(tile.row_major(first_row + r, column));
    }
  }

 private:
  static HIPATTN_DEVICE unsigned thread() {
    return static_cast<unsigned>(recomputed(thread_index())) % Threads;
  }
  static HIPATTN_DEVICE int own_column() { return static_cast<int>(thread() % kWords) * kPerWord; }
  static HIPATTN_DEVICE unsigned own_first_row() { return thread() / kWords * kRows; }

  Chunk<kType> chunks_[kChunks][kPerWord];
  uint32_t kept_ = 0;
  bool is_loading_ = false;
};

}  // namespace hipattn::kernels
