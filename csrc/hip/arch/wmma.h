// RDNA's atom: 16 rows x 16 columns x 16 deep, one WMMA. See amd_atom.h for the layout.
// gfx12 gives each half-wave 8 of the depth. gfx11 wants all 16 in both half-waves, and interleaves the
// halves' results, which the order of the right operand's rows undoes.
#pragma once

#include "hip/arch/amd_atom.h"

namespace hipattn::kernels {

template <DType Type>
struct MatrixAtom : AmdAtom<Type> {
  static constexpr bool kDuplicatesHalves = kFamily == Family::rdna3;
  static constexpr int kChunks = kDuplicatesHalves ? 2 : 1;

  struct Left {
    Chunk<Type> chunk[kChunks];
  };
  using Right = Left;

  // `read(row, depth)` gives the chunk there.
  template <class Read>
  static HIPATTN_DEVICE Left gather_left(const Read& read) {
    const int row = lane_index() % 16;
    if constexpr (kDuplicatesHalves) {
      return {{read(row, 0), read(row, 8)}};
    } else {
      return {{read(row, lane_index() / 16 * 8)}};
    }
  }

  template <class Operand>
  static HIPATTN_DEVICE Left read_left(const Operand& operand, int row, int depth) {
    return gather_left([&](int r, int d) HIPATTN_LAMBDA { return operand.from(row, depth).read(r, d); });
  }

  // For the lanes whose first row is `row`.
  static HIPATTN_DEVICE int right_index(int row, int /*line*/) {
    return kDuplicatesHalves ? row % 2 * 8 + row / 2 : row;
  }

  static HIPATTN_DEVICE Right right_from(const Chunk<Type> (&lines)[1]) { return join_halves(lines[0]); }

  template <class Operand>
  static HIPATTN_DEVICE Right read_right(const Operand& operand, int column, int depth) {
    return gather_left([&](int r, int d)
                           HIPATTN_LAMBDA { return operand.from(column, depth).read(right_index(r, 0), d); });
  }

  template <class Tile>
  static HIPATTN_DEVICE Left left_from(const Tile& tile, int block, int span) {
    return join_halves(AmdAtom<Type>::pack_span(&tile.at[block][8 * span]));
  }

  template <class Tile>
  static HIPATTN_DEVICE void multiply(Tile& tile, int block, int span, const Left& left, const Right& right) {
    float* sums = &tile.at[block][8 * span];
    const Sums result =
        wmma(right, left, Sums{sums[0], sums[1], sums[2], sums[3], sums[4], sums[5], sums[6], sums[7]});
    HIPATTN_UNROLL
    for (int e = 0; e < 8; ++e) sums[e] = result[e];
  }

 private:
  using Sums = Vector<float, 8>;

  // From each half-wave's own 8 of the depth.
  static HIPATTN_DEVICE Left join_halves(const Chunk<Type>& own) {
    Left left{{own}};
    if constexpr (kDuplicatesHalves) {
      const bool is_first = lane_index() < 16;
      HIPATTN_UNROLL
      for (int w = 0; w < 4; ++w) {
        const uint32_t other = exchange<16>(own.word[w]);
        left.chunk[0].word[w] = is_first ? own.word[w] : other;
        left.chunk[1].word[w] = is_first ? other : own.word[w];
      }
    }
    return left;
  }

  static HIPATTN_DEVICE Sums wmma(const Left& a, const Left& b, Sums sums) {
#if HIPATTN_WMMA == 3
    using Halves = Vector<_Float16, 16>;
    using Shorts = Vector<short, 16>;
    if constexpr (Type == DType::f16) {
      return __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(bit_cast<Halves>(a), bit_cast<Halves>(b), sums);
    } else {
      return __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(bit_cast<Shorts>(a), bit_cast<Shorts>(b), sums);
    }
#else
    using Halves = Vector<_Float16, 8>;
    using Shorts = Vector<short, 8>;
    if constexpr (Type == DType::f16) {
      return __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(bit_cast<Halves>(a), bit_cast<Halves>(b), sums);
    } else {
      return __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(bit_cast<Shorts>(a), bit_cast<Shorts>(b),
                                                               sums);
    }
#endif
  }
};

}  // namespace hipattn::kernels
