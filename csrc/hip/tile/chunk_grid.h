// Which chunks of an LdsTile each of `Threads` threads brings: those of a few passes down the rows, and of a
// few across the columns.
#pragma once

#include "hip/arch/async_copy.h"
#include "hip/tile/lds_tile.h"

namespace hipattn::kernels {

template <class Tile, int Threads>
class ChunkGrid {
  static constexpr int kChunksInRow = Tile::kColumns / kChunkLength<Tile::kType>;

 public:
  static constexpr int kLength = kChunkLength<Tile::kType>;

  // To transpose in registers, a thread takes the same chunk of a group of consecutive rows. Its neighbours
  // soon take other rows rather than other chunks, which would store to the same banks.
  static constexpr int kGroup = !Tile::kTransposed ? 1 : Tile::kRows * kChunksInRow >= 4 * Threads ? 4 : 2;
  static constexpr int kThreadsInRow =
      min_of(kChunksInRow & -kChunksInRow, Tile::kTransposed ? (Tile::kHasGaps ? 4 : 2)
                                           : kCopiesDirectly ? 8
                                                             : 16);
  static constexpr int kPassRows = min_of(Tile::kRows, Threads / kThreadsInRow * kGroup);
  static constexpr int kThreadsInStripe = kPassRows / kGroup * kThreadsInRow;
  static constexpr int kPassColumns = Threads / kThreadsInStripe * kThreadsInRow * kLength;
  static constexpr int kRowPasses = Tile::kRows / kPassRows;
  static constexpr int kColumnPasses = ceil_div(Tile::kColumns, kPassColumns);
  static_assert(Tile::kRows % kPassRows == 0 && Threads % kThreadsInStripe == 0);

 protected:
  HIPATTN_DEVICE int first_row() const {
    return static_cast<int>(thread_ % kThreadsInStripe / kThreadsInRow) * kGroup;
  }
  HIPATTN_DEVICE int row_at(int index) const {
    return first_row() + index / kGroup * kPassRows + index % kGroup;
  }
  HIPATTN_DEVICE int column_in(int pass) const {
    const unsigned stripe = kThreadsInStripe == Threads ? 0 : thread_ / kThreadsInStripe;
    return static_cast<int>(stripe * kThreadsInRow + thread_ % kThreadsInRow) * kLength + pass * kPassColumns;
  }
  HIPATTN_DEVICE bool takes_part(int pass) const {
    return (pass + 1) * kPassColumns <= Tile::kColumns || column_in(pass) < Tile::kColumns;
  }

  unsigned thread_ = 0;
};

}  // namespace hipattn::kernels
