// P V for the pipelined forward: one wavefront's 32 rows of output, which take 32 keys at a time. A right
// fragment is one half of those keys by one span of 32 columns, and takes as many slots of the pipeline as
// one of K.
#pragma once

#include "hip/arch/mfma_steps.h"
#include "hip/tile/product.h"
#include "hip/tile/quad_tile.h"
#include "hip/tile/swizzled_loader.h"

namespace hipattn::kernels {

// MatrixAtom's left fragments, for two blocks of 16 rows.
template <DType Type>
struct PackedWeights {
  Chunk<Type> block[2];
};

// Before gfx950: 16 x 16 instructions, from a tile that was transposed on its way to LDS.
template <DType Type, int Columns>
class OutputAccumulator16 {
 public:
  template <int Keys, int Width>
  using Tile = QuadTile<Type, Keys, Width>;
  template <class Filled, int Waves>
  using Loader = QuadLoader<Filled, Waves>;
  using Out = Accumulator<MatrixProduct<Type>, 32, Columns>;

  static HIPATTN_DEVICE void arrange(PackedWeights<Type>& /*weights*/, int /*word*/) {}

  HIPATTN_DEVICE void multiply(int half, int span, int slot, const PackedWeights<Type>& weights,
                               const Chunk<Type>& values) {
    const int block = slot % 2, parity = slot / 2;
    mfma_16x16<Type>(sums_[block][2 * span + parity], weights.block[block], half, values, parity);
  }

  HIPATTN_DEVICE void scale(const float (&of_row)[2]) {
    HIPATTN_UNROLL
    for (int index = 0; index < Columns / 8; ++index) sums_[index % 2][index / 2] *= of_row[index % 2];
  }

  HIPATTN_DEVICE void return_to_accumulators() {
    HIPATTN_UNROLL
    for (int index = 0; index < Columns / 8; ++index) to_accumulator_registers(sums_[index % 2][index / 2]);
  }

  HIPATTN_DEVICE Out finish() const {
    Out out;
    out.for_each([&](float& sum, int r, int c)
                     HIPATTN_LAMBDA { sum = sums_[r][c / 8 * 2 + c % 2][c % 8 / 2]; });
    return out;
  }

 private:
  MfmaSums<4> sums_[2][Columns / 16] = {};
};

// gfx950: 32 x 32 instructions, from transposing reads. Weights are swapped into their layout, and the sums
// back out of it at the end.
template <DType Type, int Columns>
class OutputAccumulator32 {
 public:
  template <int Keys, int Width>
  using Tile = SwizzledTile<Type, Keys, Width>;
  template <class Filled, int Waves>
  using Loader = SwizzledLoader<Filled, Waves>;
  using Out = Accumulator<MatrixProduct<Type>, 32, Columns>;

  // Once both blocks have this word.
  static HIPATTN_DEVICE void arrange(PackedWeights<Type>& weights, int word) {
    swap_row_blocks(weights.block[0].word[word], weights.block[1].word[word]);
  }

  HIPATTN_DEVICE void multiply(int half, int span, int slot, const PackedWeights<Type>& weights,
                               const Chunk<Type>& values) {
    if (slot == 0) mfma_32x32<Type>(sums_[span], weights.block[half], values);
  }

  HIPATTN_DEVICE void scale(const float (&of_row)[2]) {
    const float factor = lane_index() % 32 < 16 ? of_row[0] : of_row[1];
    HIPATTN_UNROLL
    for (auto& sums : sums_) sums *= factor;
  }

  HIPATTN_DEVICE void return_to_accumulators() {
    HIPATTN_UNROLL
    for (auto& sums : sums_) to_accumulator_registers(sums);
  }

  // The whole wavefront must call it.
  HIPATTN_DEVICE Out finish() const {
    Out out;
    HIPATTN_UNROLL
    for (int c = 0; c < Out::kColumnSlots; ++c) {
      out.at[0][c] = sums_[c / 8][c % 8];
      out.at[1][c] = sums_[c / 8][8 + c % 8];
      swap_row_blocks(out.at[0][c], out.at[1][c]);
    }
    return out;
  }

 private:
  MfmaSums<16> sums_[Columns / 32] = {};
};

template <DType Type, int Columns>
using OutputAccumulator =
    Choose<kReadsTransposed, OutputAccumulator32<Type, Columns>, OutputAccumulator16<Type, Columns>>;

}  // namespace hipattn::kernels
