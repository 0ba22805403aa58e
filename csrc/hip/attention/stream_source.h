// A stream brings one tensor's tiles to LDS, in order, for backward's pipeline. A step sums over a tile's
// columns, and may then sum over its rows. The next tile loads all the while:
//
//   stream.start(first);
//   stream.land<false>();
//   stream.end_step(0);
//   barrier
//   stream.begin_step<Interior>(next, whether it exists);
//   ... stream.rows<Depth>() ...
//   barrier, unless there are two buffers
//   ... stream.columns() ...
//   stream.land<Interior>();
//   barrier
//   stream.end_step(the next step's buffer, from 0);
//
// `Interior` promises whole chunks, and that the tile which starts to load is whole or past `end`.
// Every wavefront may read, and calls end_step. transposing_stream.h and direct_streams.h have the streams.
#pragma once

#include "hip/attention/token_rows.h"

namespace hipattn::kernels {

// The word that starts `bytes` % 4 bytes into `first`.
HIPATTN_DEVICE uint32_t shifted_word(uint32_t first, uint32_t second, unsigned bytes) {
  return static_cast<uint32_t>((uint64_t{second} << 32 | first) >> (bytes * 8 & 31));
}

template <int Buffers>
HIPATTN_DEVICE int buffer_after(int buffer) {
  return Buffers == 2 ? buffer ^ 1 : buffer == Buffers - 1 ? 0 : buffer + 1;
}

// Where the copy of a tile lies that `columns()` reads.
struct LdsBytes {
  char* data;
  int size;
};

// The end of a stream whose interior steps are never last, which then compile without the comparison.
inline constexpr int kEndless = -1;
HIPATTN_DEVICE bool is_before(int position, int end) { return end == kEndless || position < end; }

// One head of one sequence.
struct StreamSource {
  const BatchArgs& batch;
  const HeadsView& view;
  Tokens tokens;
  int head, columns;
  int first_column;       // of those that `columns()` gives
  bool has_whole_chunks;  // see TileLoader::begin_whole. Rows then don't overlap either.
  int end;                // at which even an interior step stops loading

  // They may start at any element, as those of an odd head size do. A stream then prefetches the aligned
  // words that cover them, and shifts those into place.
  HIPATTN_DEVICE bool has_contiguous_rows() const {
    return view.column_stride == 1 && view.position_stride <= kMaxWholeRowStride && columns > 0;
  }

  template <DType Type>
  HIPATTN_DEVICE TokenRows<Type> rows() const {
    return {batch, view, tokens, head, 0, columns};
  }
};

}  // namespace hipattn::kernels
