// The atom for the target's own fp8 format. A pair of bytes lies in LDS and in a fragment just as one fp16
// does, so this is the fp16 atom, with depths counted in pairs and another instruction.
#pragma once

#include "hip/arch/matrix_atom.h"
#include "hip/tile/fp8.h"

namespace hipattn::kernels {

#if HIPATTN_NVIDIA

// Widens each fragment as it is read, which serves every NVIDIA target. It loses nothing on sm_90, where
// ptxas turns an fp8 mma.sync into conversions and fp16 products.
struct Fp8Atom : MatrixAtom<DType::f16> {
  using Halves = MatrixAtom<DType::f16>;
  struct Left {
    Chunk<DType::f16> first, second;
  };
  using Right = Left;

  template <class Operand>
  static HIPATTN_DEVICE Left read_left(const Operand& operand, int row, int depth) {
    return widen(Halves::read_left(operand, row, depth));
  }

  template <class Operand>
  static HIPATTN_DEVICE Right read_right(const Operand& operand, int column, int depth) {
    return widen(Halves::read_right(operand, column, depth));
  }

  template <class Tile>
  static HIPATTN_DEVICE void multiply(Tile& tile, int block, int span, const Left& left, const Right& right) {
    Halves::multiply(tile, block, span, left.first, right.first);
    Halves::multiply(tile, block, span, left.second, right.second);
  }

 private:
  static HIPATTN_DEVICE Left widen(const Chunk<DType::f16>& bytes) {
    Left halves;
    HIPATTN_UNROLL
    for (int w = 0; w < 4; ++w) {
      WidenedFp8 pairs;
#if __CUDA_ARCH__ >= 890
      asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;"
          "  cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
          : "=r"(pairs.first), "=r"(pairs.second)
          : "r"(bytes.word[w]));
#else
      pairs = widen_fp8(bytes.word[w], DType::e4m3fn);
#endif
      halves.first.word[w] = pairs.first;
      halves.second.word[w] = pairs.second;
    }
    return halves;
  }
};

#elif defined(HIPATTN_MFMA) && HIPATTN_MFMA >= 3

struct Fp8Atom : MatrixAtom<DType::f16> {
  template <class Tile>
  static HIPATTN_DEVICE void multiply(Tile& tile, int block, int span, const Left& left, const Right& right) {
    using Inputs = Vector<int64_t, 2>;
    const auto b = bit_cast<Inputs>(left);
    HIPATTN_UNROLL
    for (int half = 0; half < 2; ++half) {
      const auto a = bit_cast<Inputs>(right.block[half]);
      float* sums = &tile.at[block][8 * span + 4 * half];
      Vector<float, 4> result = {sums[0], sums[1], sums[2], sums[3]};
      result = __builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8(a[0], b[0], result, 0, 0, 0);
      result = __builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8(a[1], b[1], result, 0, 0, 0);
      HIPATTN_UNROLL
      for (int e = 0; e < 4; ++e) sums[e] = result[e];
    }
  }
};

#elif defined(HIPATTN_WMMA) && HIPATTN_WMMA == 4

struct Fp8Atom : MatrixAtom<DType::f16> {
  template <class Tile>
  static HIPATTN_DEVICE void multiply(Tile& tile, int block, int span, const Left& left, const Right& right) {
    const auto a = bit_cast<Vector<int, 4> >(right);
    const auto b = bit_cast<Vector<int, 4> >(left);
    float* sums = &tile.at[block][8 * span];
    Vector<float, 8> result = {sums[0], sums[1], sums[2], sums[3], sums[4], sums[5], sums[6], sums[7]};
    HIPATTN_UNROLL
    for (int w = 0; w < 4; w += 2) {
      using Input = Vector<int, 2>;
      result = __builtin_amdgcn_wmma_f32_16x16x16_fp8_fp8_w32_gfx12(Input{a[w], a[w + 1]},
                                                                    Input{b[w], b[w + 1]}, result);
    }
    HIPATTN_UNROLL
    for (int e = 0; e < 8; ++e) sums[e] = result[e];
  }
};

#else

struct Fp8Atom;  // never used: has_matrix_product is false for both formats

#endif

}  // namespace hipattn::kernels
