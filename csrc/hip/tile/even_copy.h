// Fills a narrow upright tile whose rows all exist and lie evenly apart, but can't be read in chunks. Unlike
// ElementCopy's, its loads stay in flight from `begin` to `finish`. It takes the two usual layouts:
//
//   contiguous rows of any alignment   a thread reads one word of some consecutive rows, by elements
//   contiguous, aligned columns        it reads the same, by chunks down the columns
#pragma once

#include "hip/tile/elements.h"

namespace hipattn::kernels {

template <class Tile, int Threads>
class EvenCopy {
  static constexpr DType kType = Tile::kType;
  using Piece = Chunk<kType>;
  static constexpr int kPerWord = Piece::kPerWord;
  static constexpr int kWords = Tile::kColumns / kPerWord;
  static constexpr int kShare = Tile::kRows * kWords / Threads;

 public:
  // The kernels of wider tiles have no registers for it.
  static constexpr bool kFits =
      Threads % kWords == 0 && kShare > 0 && kShare <= 8 && kShare % Piece::kLength == 0;

  // Returns false, and does nothing, for any other layout.
  HIPATTN_DEVICE bool begin(const Element<kType>* first, int64_t row_stride, int64_t column_stride,
                            int columns) {
    if (columns <= 0) return false;
    const int column = own_column();
    kept_ = column + kPerWord <= columns ? ~0U : column < columns ? 0xffff : 0;
    // Columns past the end repeat the last one's load.
    const int left = min_of(column, columns - 1);
    const int right = min_of(column + 1, columns - 1);
    if (column_stride == 1 && static_cast<uint64_t>(row_stride) <= kMaxWholeRowStride) {
      layout_ = Layout::rows;
      load_rows(first + left, first + right, static_cast<uint32_t>(row_stride));
    } else if (row_stride == 1 && column_stride % Piece::kLength == 0 &&
               reinterpret_cast<uintptr_t>(first) % kChunkBytes == 0) {
      layout_ = Layout::columns;
      load_columns(first + left * column_stride, first + right * column_stride);
    }
    return layout_ != Layout::other;
  }

  HIPATTN_DEVICE void finish(const Tile& tile) const {
    if (layout_ == Layout::rows) {
      store(tile,
            [&](int r) HIPATTN_LAMBDA { return kPerWord == 1 ? left_[r] : low_halves(left_[r], right_[r]); });
    } else if (layout_ == Layout::columns) {
      store(tile, [&](int r) HIPATTN_LAMBDA {
        if (kPerWord == 1) return left_[r];
        return r % 2 == 0 ? low_halves(left_[r / 2], right_[r / 2])
                          : high_halves(left_[r / 2], right_[r / 2]);
      });
    }
  }

 private:
  enum class Layout { other, rows, columns };

  static HIPATTN_DEVICE unsigned thread() {
    return static_cast<unsigned>(recomputed(thread_index())) % Threads;
  }
  static HIPATTN_DEVICE int own_column() { return static_cast<int>(thread() % kWords) * kPerWord; }
  static HIPATTN_DEVICE unsigned own_first_row() { return thread() / kWords * kShare; }

  HIPATTN_DEVICE void load_rows(const Element<kType>* left, const Element<kType>* right,
                                uint32_t row_stride) {
    const uint32_t first = own_first_row() * row_stride;
    HIPATTN_UNROLL
    for (int r = 0; r < kShare; ++r) {
      left_[r] = left[first + r * row_stride];
      if constexpr (kPerWord == 2) right_[r] = right[first + r * row_stride];
    }
  }

  HIPATTN_DEVICE void load_columns(const Element<kType>* left, const Element<kType>* right) {
    const unsigned first = own_first_row();
    HIPATTN_UNROLL
    for (int r = 0; r < kShare; r += Piece::kLength) {
      const Piece lefts = Piece::load(left + first + r);
      const Piece rights = kPerWord == 2 ? Piece::load(right + first + r) : Piece{};
      HIPATTN_UNROLL
      for (int w = 0; w < Piece::kWords; ++w) {
        left_[r / kPerWord + w] = lefts.word[w];
        right_[r / kPerWord + w] = rights.word[w];
      }
    }
  }

  template <class WordOf>
  HIPATTN_DEVICE void store(const Tile& tile, const WordOf& word_of) const {
    const auto first_row = static_cast<int>(own_first_row());
    const int column = own_column();
    HIPATTN_UNROLL
    for (int r = 0; r < kShare; ++r)
      Run<kType, kPerWord>{{word_of(r) & kept_}}.store(tile.row_major(first_row + r, column));
  }

  // What the loads of the word's two columns brought. No two share a register, which would wait for the
  // first.
  uint32_t left_[max_of(kShare, 1)], right_[max_of(kShare, 1)];
  uint32_t kept_ = 0;
  Layout layout_ = Layout::other;
};

}  // namespace hipattn::kernels
