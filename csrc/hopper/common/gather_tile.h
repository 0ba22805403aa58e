// Fills a row-major tile by elements, like ElementCopy, in far less code and fewer registers.
#pragma once

#include "hip/tile/elements.h"

namespace hipattn::kernels {

// Neighbouring lanes take neighbouring rows, and each has `InFlight` chunks in flight.
template <int Threads, int InFlight, class Tile, class Source>
HIPATTN_DEVICE void gather_tile(const Tile& tile, const Source& source) {
  constexpr int kLength = kChunkLength<Tile::kType>;
  constexpr int kDown = min_of(Tile::kRows, Threads);
  constexpr int kStep = Threads / kDown * kLength;
  const unsigned thread = static_cast<unsigned>(recomputed(thread_index())) % Threads;
  HIPATTN_NO_UNROLL
  for (int skipped = 0; skipped < Tile::kRows; skipped += kDown) {
    const int row = skipped + static_cast<int>(thread % kDown);
    HIPATTN_NO_UNROLL
    for (int column = static_cast<int>(thread / kDown) * kLength; column < Tile::kColumns;
         column += InFlight * kStep) {
      Chunk<Tile::kType> chunks[InFlight];
      HIPATTN_UNROLL
      for (int i = 0; i < InFlight; ++i) chunks[i] = source.gather(row, column + i * kStep);
      HIPATTN_UNROLL
      for (int i = 0; i < InFlight; ++i) chunks[i].store(tile.row_major(row, column + i * kStep));
    }
  }
}

}  // namespace hipattn::kernels
