// A tile of a matrix in LDS. Rows are padded (see layout.h). A product that can't read across rows gets a
// transposed copy, which the loader writes.
#pragma once

#include "hip/tile/elements.h"

namespace hipattn::kernels {

// Where a row starts, in elements. `HasGaps` is for the matrix product's tiles.
template <DType Type, int Pitch, bool HasGaps>
HIPATTN_DEVICE int row_start(int row) {
  constexpr ProductKind kKind{kFamily, KernelPath::matrix, Type};
  constexpr int kGap = HasGaps ? kKind.gap_bytes() / element_bytes(Type) : 0;
  constexpr unsigned kRowsBetweenGaps = kKind.rows_between_gaps();
  return row * Pitch + static_cast<int>(static_cast<unsigned>(row) / kRowsBetweenGaps) * kGap;
}

// One side of a product: (index, depth), where depth is summed over.
template <DType Type, int Depth, int Pitch, bool DepthIsMinor = true, bool HasGaps = false>
struct LdsOperand {
  static constexpr int kDepth = Depth;
  static constexpr bool kDepthIsMinor = DepthIsMinor;
  static constexpr bool kInRegisters = false;

  const Element<Type>* data;

  HIPATTN_DEVICE const Element<Type>* address(int index, int depth) const {
    return data + (DepthIsMinor ? row_start<Type, Pitch, HasGaps>(index) + depth : depth * Pitch + index);
  }
  HIPATTN_DEVICE Chunk<Type> chunk(int index, int depth) const {
    static_assert(DepthIsMinor);
    return Chunk<Type>::load(address(index, depth));
  }
  // The same for a product, whose whole wavefront reads.
  HIPATTN_DEVICE Chunk<Type> read(int index, int depth) const {
    note_operand_read(address(index, depth));
    return chunk(index, depth);
  }
  // The operand that starts at a multiple of 16 in index.
  HIPATTN_DEVICE LdsOperand from(int index, int depth) const { return {address(index, depth)}; }
};

// One column of consecutive rows' chunks.
template <DType Type, int Length, int Count>
HIPATTN_DEVICE Run<Type, Count> column_of(const Run<Type, Length> (&chunks)[Count], int c) {
  Run<Type, Count> run;
  HIPATTN_UNROLL
  for (int w = 0; w < Run<Type, Count>::kWords; ++w) {
    if constexpr (Type == DType::f32 || Count == 1) {
      run.word[w] = chunks[w][c];
    } else {
      const uint32_t first = chunks[2 * w].word[c / 2];
      const uint32_t second = chunks[2 * w + 1].word[c / 2];
      run.word[w] = c % 2 == 0 ? low_halves(first, second) : high_halves(first, second);
    }
  }
  return run;
}

// Columns are the index that is usually contiguous in global memory.
template <class Product, int Rows, int Columns, Sum Summed>
class LdsTile {
  static constexpr ProductKind kKind = Product::kKind;
  static constexpr int kPitch = kKind.pitch(Columns);
  static constexpr int kTransposedPitch = kKind.pitch(Rows);

  static constexpr int kRowMajorElements = kKind.padded_bytes(Rows, Columns) / element_bytes(kKind.dtype);

 public:
  static constexpr DType kType = kKind.dtype;
  static constexpr int kRows = Rows;
  static constexpr int kColumns = Columns;
  static constexpr int kBytes = kKind.tile_bytes(Rows, Columns, Summed);
  static constexpr bool kHasGaps = kKind.gap_bytes() > 0;
  static constexpr bool kRowMajor = kKind.stores_row_major(Summed);
  static constexpr bool kTransposed = kKind.stores_transposed(Summed);

  HIPATTN_DEVICE explicit LdsTile(char* lds) : data_(reinterpret_cast<Element<kType>*>(lds)) {}

  // The rows from `first_row`, a multiple of 16, as an operand whose depth is the first columns.
  template <int Depth = Columns>
  HIPATTN_DEVICE auto rows_from(int first_row = 0) const {
    static_assert(Summed != Sum::over_rows);
    return LdsOperand<kType, Depth, kPitch, true, kHasGaps>{row_major(first_row, 0)};
  }

  // The columns from `first_column`, a multiple of 16, as an operand whose depth is the first rows.
  template <int Depth = Rows>
  HIPATTN_DEVICE auto columns_from(int first_column = 0) const {
    static_assert(Summed != Sum::over_columns);
    if constexpr (kTransposed) {
      return LdsOperand<kType, Depth, kTransposedPitch, true, kHasGaps>{transposed(0, first_column)};
    } else {
      return LdsOperand<kType, Depth, kPitch, false>{row_major(0, first_column)};
    }
  }

  // For loaders: writes the chunks at one column of `Count` consecutive rows, from a multiple of `Count`.
  template <int Count>
  HIPATTN_DEVICE void store(int row, int column, const Chunk<kType> (&chunks)[Count]) const {
    if constexpr (kRowMajor) {
      HIPATTN_UNROLL
      for (int r = 0; r < Count; ++r) chunks[r].store(row_major(row, column) + r * kPitch);
    }
    if constexpr (kTransposed) {
      HIPATTN_UNROLL
      for (int c = 0; c < kChunkLength<kType>; ++c)
        column_of(chunks, c).store(transposed(row, column) + c * kTransposedPitch);
    }
  }

  HIPATTN_DEVICE Element<kType>* row_major(int row, int column) const {
    return data_ + row_start<kType, kPitch, kHasGaps>(row) + column;
  }
  HIPATTN_DEVICE Element<kType>* transposed(int row, int column) const {
    return data_ + (kRowMajor ? kRowMajorElements : 0) +
           row_start<kType, kTransposedPitch, kHasGaps>(column) + row;
  }

 private:
  Element<kType>* data_;
};

}  // namespace hipattn::kernels
