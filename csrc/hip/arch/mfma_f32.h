// CDNA's fp32 atom: 16 rows x 16 columns x 16 deep, as four 16x16x4 MFMAs, which round as FMAs do.
//
//   lane l    row l % 16, and the 4 columns from 4 * (l / 16) of each span
//
// Each instruction takes one of a lane's four elements from both operands.
#pragma once

#include "hip/arch/mfma.h"

namespace hipattn::kernels {

template <>
struct MatrixAtom<DType::f32> : AmdAtom<DType::f32> {
  using Left = Chunk<DType::f32>;
  using Right = Left;

  // `read(row, depth)` gives the chunk there.
  template <class Read>
  static HIPATTN_DEVICE Left gather_left(const Read& read) {
    return read(row(0), column(0));
  }

  template <class Operand>
  static HIPATTN_DEVICE Left read_left(const Operand& operand, int index, int depth) {
    return operand.from(index, depth).read(row(0), column(0));
  }

  template <class Operand>
  static HIPATTN_DEVICE Right read_right(const Operand& operand, int index, int depth) {
    return read_left(operand, index, depth);
  }

  template <class Tile>
  static HIPATTN_DEVICE Left left_from(const Tile& tile, int block, int span) {
    return round_run<DType::f32, 4>(&tile.at[block][4 * span]);
  }

  // A span is summed apart: one long chain of additions would round several times worse.
  template <class Tile>
  static HIPATTN_DEVICE void multiply(Tile& tile, int block, int span, const Left& left, const Right& right) {
    Vector<float, 4> part{};
    HIPATTN_UNROLL
    for (int e = 0; e < 4; ++e) {
      part = __builtin_amdgcn_mfma_f32_16x16x4f32(bit_cast<float>(right.word[e]),
                                                  bit_cast<float>(left.word[e]), part, 0, 0, 0);
    }
    HIPATTN_UNROLL
    for (int e = 0; e < 4; ++e) tile.at[block][4 * span + e] += part[e];
  }
};

}  // namespace hipattn::kernels
