// gfx950's MatrixAtom, for right operands in a SwizzledTile.
#pragma once

#include "hip/arch/matrix_atom.h"
#include "hip/tile/swizzled_tile.h"

namespace hipattn::kernels {

template <class Tile, int Depth>
struct WholeTileOperand {
  static constexpr int kDepth = Depth;
  Tile tile;
};

// For sums over the tile's columns.
template <DType Type>
struct SwizzledAtom : MatrixAtom<Type> {
  template <class Operand>
  static HIPATTN_DEVICE auto read_right(const Operand& operand, int row, int depth) {
    return typename MatrixAtom<Type>::Right{
        {operand.tile.read_rows(row, 0, depth), operand.tile.read_rows(row, 1, depth)}};
  }
};

// For sums over its rows. Transposing reads leave a lane runs of 4 columns.
template <DType Type>
struct TransposingAtom : MatrixAtom<Type> {
  static HIPATTN_DEVICE int column(int slot, int lane = lane_index()) {
    return lane / 16 * 4 + slot / 4 * 16 + slot % 4;
  }

  template <class Operand>
  static HIPATTN_DEVICE auto read_right(const Operand& operand, int column, int depth) {
    return typename MatrixAtom<Type>::Right{
        {operand.tile.read_16_columns(depth, column), operand.tile.read_16_columns(depth, column + 16)}};
  }

  template <DType Out, class Tile, class Visit>
  static HIPATTN_DEVICE void emit(const Tile& tile, const Visit& visit) {
    HIPATTN_UNROLL
    for (int r = 0; r < Tile::kRowSlots; ++r) {
      HIPATTN_UNROLL
      for (int c = 0; c < Tile::kColumnSlots; c += 4) visit(r, column(c), round_run<Out, 4>(&tile.at[r][c]));
    }
  }
};

}  // namespace hipattn::kernels
