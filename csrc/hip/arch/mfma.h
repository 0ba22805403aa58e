// CDNA's atom: 16 rows x 32 columns x 32 deep, as two 16x16 MFMA blocks. See amd_atom.h for the layout.
// Before gfx950 an instruction is 16 deep, and takes the first or the last four of each lane's eight
// elements: both operands permute the depth alike, so the sum is the same.
#pragma once

#include "hip/arch/amd_atom.h"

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

  template <class Operand>
  static HIPATTN_DEVICE Right read_right(const Operand& operand, int column, int depth) {
    const int lane = lane_index();
    const int first = lane % 16 / 4 * 8 + lane % 4;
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
      float* sums = &tile.at[block][8 * span + 4 * half];
      const Sums result = mfma(right.block[half], left, Sums{sums[0], sums[1], sums[2], sums[3]});
      HIPATTN_UNROLL
      for (int e = 0; e < 4; ++e) sums[e] = result[e];
    }
  }

 private:
  using Sums = Vector<float, 4>;

  static HIPATTN_DEVICE Sums mfma(const Chunk<Type>& a, const Chunk<Type>& b, Sums sums) {
#if HIPATTN_MFMA == 4
    if constexpr (Type == DType::f16) {
      using Input = Vector<_Float16, 8>;
      return __builtin_amdgcn_mfma_f32_16x16x32_f16(bit_cast<Input>(a), bit_cast<Input>(b), sums, 0, 0, 0);
    } else {
      using Input = Vector<__bf16, 8>;
      return __builtin_amdgcn_mfma_f32_16x16x32_bf16(bit_cast<Input>(a), bit_cast<Input>(b), sums, 0, 0, 0);
    }
#else
    HIPATTN_UNROLL
    for (int w = 0; w < 4; w += 2) {
      const Vector<uint32_t, 2> x = {a.word[w], a.word[w + 1]};
      const Vector<uint32_t, 2> y = {b.word[w], b.word[w + 1]};
      if constexpr (Type == DType::f16) {
        using Input = Vector<_Float16, 4>;
        sums = __builtin_amdgcn_mfma_f32_16x16x16f16(bit_cast<Input>(x), bit_cast<Input>(y), sums, 0, 0, 0);
      } else {
        using Input = Vector<short, 4>;
        sums =
            __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(bit_cast<Input>(x), bit_cast<Input>(y), sums, 0, 0, 0);
      }
    }
    return sums;
#endif
  }
};

}  // namespace hipattn::kernels
