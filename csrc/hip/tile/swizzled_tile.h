// A tile of a 16-bit matrix in CDNA's LDS, with no padding, so that gfx950 can load straight into it:
//
//   [panel of 64 columns][row][8 chunks, in an order that depends on the row]
//
// A row of a panel is one cache line. The order keeps MatrixAtom's reads of both operands, and on gfx950 the
// transposing reads below, free of bank conflicts. So there one copy serves sums over either index.
#pragma once

#include "hip/arch/transposing_read.h"

namespace hipattn::kernels {

template <DType Type, int Rows, int Columns>
class SwizzledTile {
 public:
  static constexpr DType kType = Type;
  static constexpr int kRows = Rows;
  static constexpr int kColumns = Columns;
  static constexpr int kPanelColumns = 64;
  static constexpr int kBytes = Rows * Columns * element_bytes(Type);
  static_assert(element_bytes(Type) == 2 && Rows % 16 == 0 && Columns % kPanelColumns == 0);

  // One side of a product, as an LdsOperand is. Its depth is the first columns.
  template <int Depth>
  struct Operand {
    static constexpr int kDepth = Depth;
    static constexpr bool kInRegisters = false;

    const Element<Type>* data;
    int first_row, first_column;

    HIPATTN_DEVICE Chunk<Type> read(int row, int column) const {
      const Element<Type>* address = at(data, row, column, first_row, first_column);
      note_operand_read(address);
      return Chunk<Type>::load(address);
    }
    // From a multiple of 16 in rows, and of 32 in columns.
    HIPATTN_DEVICE Operand from(int row, int column) const {
      return {data, first_row + row, first_column + column};
    }
  };

  HIPATTN_DEVICE explicit SwizzledTile(char* lds) : data_(reinterpret_cast<Element<Type>*>(lds)) {}

  HIPATTN_DEVICE Element<Type>* data() const { return data_; }
  static HIPATTN_DEVICE int row_of(unsigned element) {
    return static_cast<int>(element / kPanelColumns % Rows);
  }

  // What a row's columns are XORed with. It repeats every 16 rows, and rows 4 apart in an 8 have the same.
  static HIPATTN_DEVICE int swizzle(int row) {
    return kFamily == Family::cdna4 ? (row & 2) << 4 | (row & 8) << 1 : (row & 3) << 4;
  }

  template <int Depth = Columns>
  HIPATTN_DEVICE Operand<Depth> rows_from(int first_row = 0) const {
    return {data_, first_row, 0};
  }

  // MatrixAtom's right fragment for one of the two blocks of the 32 rows from `first_row`, by the 32 columns
  // from `first_column`.
  HIPATTN_DEVICE Chunk<Type> read_rows(int first_row, int block, int first_column) const {
    const int lane = lane_index();
    const Operand<Columns> rows{data_, first_row + 4 * block, first_column};
    return rows.read(lane % 16 / 4 * 8 + lane % 4, lane / 16 * 8);
  }

  // gfx950. mfma_16x16's right operand that sums over the 32 rows from `first_row`. Lane l's sums are then
  // the 4 columns from `first_column` + 4 (l / 16), where `first_column` is a multiple of 16.
  HIPATTN_DEVICE Chunk<Type> read_16_columns(int first_row, int first_column) const {
    const int lane = lane_index();
    return read_down(first_row, lane / 16 * 8 + lane % 16 / 4, lane % 4 * 4, first_column);
  }

  // gfx950. mfma_32x32's right operand that sums over half of the 32 rows from `first_row`: those that
  // swap_row_blocks leaves in the first, or the second, of two left fragments. Lane l's sums are then the 16
  // columns from `first_column` + 16 (l / 32), where `first_column` is a multiple of 32.
  HIPATTN_DEVICE Chunk<Type> read_32_columns(int first_row, int half, int first_column) const {
    const int lane = lane_index();
    const int piece = lane % 32 / 16 * 4 + lane % 4;
    const int row = lane / 32 * 16 + 8 * half + lane % 16 / 4;
    return read_down(first_row, row, piece % 2 * 16 + piece / 2 * 4, first_column);
  }

 private:
  // `row` and `column` are the lane's, and `column` shares no bit with `first_column`. Few addresses then
  // differ by more than a constant, and each that does takes a register.
  static HIPATTN_DEVICE const Element<Type>* at(const Element<Type>* data, int row, int column, int first_row,
                                                int first_column) {
    const int own = (row * kPanelColumns + column) ^ swizzle(row) ^ first_column % kPanelColumns;
    return add_bytes(data, own * element_bytes(Type)) +
           (first_column / kPanelColumns * Rows + first_row) * kPanelColumns;
  }

  HIPATTN_DEVICE Chunk<Type> read_down(int first_row, int row, int column, int first_column) const {
    const Element<Type>* address = at(data_, row, column, first_row, first_column);
    return read_transposed<Type>(address, address + 4 * kPanelColumns);
  }

  Element<Type>* data_;
};

}  // namespace hipattn::kernels
