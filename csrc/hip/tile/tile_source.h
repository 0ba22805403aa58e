// A tile of a matrix in global memory, with any strides. What lies outside it reads as 0 and is never
// touched.
#pragma once

#include "hip/tile/elements.h"

namespace hipattn::kernels {

// `RowAddress` maps a row to the address of its first column. If it `ReadsMemory`, as for a page, it is
// asked only about rows that exist.
template <DType Type, class RowAddress, bool ReadsMemory>
struct TileSource {
  static constexpr bool kReadsMemory = ReadsMemory;

  RowAddress row_address;
  int rows;  // these two may be more than the tile holds, or less than 1
  int columns;
  int64_t column_stride;
  Access access;
  // For a cache, this may be fp8. `row_address` then leads to codes, which only TileLoader can read.
  DType stored = Type;

  HIPATTN_DEVICE auto rows_from(int first) const {
    const auto address = [*this, first](int row) HIPATTN_LAMBDA { return row_address(first + row); };
    return TileSource<Type, decltype(address), ReadsMemory>{address,       rows - first, columns,
                                                            column_stride, access,       stored};
  }

  HIPATTN_DEVICE bool needs_widening() const { return stored != Type; }

  // Whether the first `width` columns can be read in whole chunks.
  HIPATTN_DEVICE bool has_whole_chunks(int width) const {
    return access == Access::chunks && !needs_widening() &&
           (columns >= width || columns % kChunkLength<Type> == 0);
  }

  // Reads a chunk by elements. Those past the end repeat the last one's load and are then zeroed: with no
  // branch between them, all the loads are in flight at once.
  HIPATTN_DEVICE Chunk<Type> gather(int row, int column) const {
    Chunk<Type> chunk{};
    if (row >= rows || column >= columns) return chunk;
    const Element<Type>* address = row_address(row) + column * column_stride;
    HIPATTN_UNROLL
    for (int e = 0; e < kChunkLength<Type>; ++e) {
      const Element<Type> element = *address;
      chunk.insert(e, column + e < columns ? element : 0);
      address += column + e + 1 < columns ? column_stride : 0;
    }
    return chunk;
  }
};

template <DType Type, bool ReadsMemory = true, class RowAddress>
HIPATTN_DEVICE TileSource<Type, RowAddress, ReadsMemory> tile_source(const RowAddress& row_address, int rows,
                                                                     int columns, int64_t column_stride,
                                                                     Access access, DType stored = Type) {
  return {row_address, rows, columns, column_stride, access, stored};
}

}  // namespace hipattn::kernels
