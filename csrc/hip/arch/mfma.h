// CDNA's atom: 16 rows x 32 columns x 32 deep, as two 16x16 MFMA blocks. See amd_atom.h for the layout.
// Before gfx950 an instruction is 16 deep, and takes the first or the last four of each lane's eight
// elements: both operands permute the depth alike, so the sum is the same.
#pragma once

#include "hip/arch/amd_atom.h"
#include "hip/arch/mfma_steps.h"

namespace hipattn::kernels {

template <DType Type>
struct MatrixAtom : AmdAtom<Type> {
  using Left = Chunk<Type>;
  struct Right {
    Chunk<Type> block[2];
  };

  // `read(row, depth)` gives the chunk there.
  template <class Read>
  static HIPATTN_DEVICE Left gather_left(const Read& read) {
    return read(lane_index() % 16, lane_index() / 16 * 8);
  }

  template <class Operand>
  static HIPATTN_DEVICE Left read_left(const Operand& operand, int row, int depth) {
    return gather_left([&](int r, int d) HIPATTN_LAMBDA { return operand.from(row, depth).read(r, d); });
  }

  // For the lanes whose first row is `row`.
  static HIPATTN_DEVICE int right_index(int row, int line) { return row / 4 * 8 + row % 4 + 4 * line; }

  static HIPATTN_DEVICE Right right_from(const Chunk<Type> (&lines)[2]) { return {{lines[0], lines[1]}}; }

  template <class Operand>
  static HIPATTN_DEVICE Right read_right(const Operand& operand, int column, int depth) {
    const int lane = lane_index();
    const int first = right_index(lane % 16, 0);
    const Operand span = operand.from(column, depth);
    return {{span.read(first, lane / 16 * 8), span.read(first + 4, lane / 16 * 8)}};
  }

  template <class Tile>
  static HIPATTN_DEVICE Left left_from(const Tile& tile, int block, int span) {
    return AmdAtom<Type>::pack_span(&tile.at[block][8 * span]);
  }

  template <class Tile>
  static HIPATTN_DEVICE void multiply(Tile& tile, int block, int span, const Left& left, const Right& right) {
    HIPATTN_UNROLL
    for (int half = 0; half < 2; ++half) {
      HIPATTN_UNROLL
      for (int step = 0; step < kMfmaSteps; ++step)
        mfma_16x16<Type>(&tile.at[block][8 * span + 4 * half], left, step, right.block[half], step);
    }
  }
};

}  // namespace hipattn::kernels
