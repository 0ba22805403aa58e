// One wave's sums over the depth. Two cases keep a second set, for accuracy:
//
//   fp32             Recent steps are summed apart, so that rounding errors don't pile up over many channels.
//   fp16 on gfx90a   Its matrix units read subnormals as 0, and gradients are often that small. A second
//                    product takes just those elements, lifted into the normal range by a power of two.
#pragma once

#include "hip/conv1x1/tiles.h"
#include "hip/tile/product.h"

namespace hipattn::kernels {

template <class Product, int Rows, int Columns>
class WaveSums {
  static constexpr ProductKind kKind = Product::kKind;
  static constexpr bool kSumsApart = kKind.dtype == DType::f32;
  static constexpr bool kLifts = kKind.flushes_subnormals();
  static constexpr int kDepthApart = 64;
  static constexpr float kLift = 1024;

 public:
  using Sums = Accumulator<Product, Rows, Columns>;

  template <class Left, class Right>
  HIPATTN_DEVICE void add_step(int step, const Left& left, const Right& right, int gradient_side) {
    Product::multiply(sums_, left, right);
    if constexpr (kLifts) {
      if (gradient_side == kLeft) Product::multiply(second_, Lifted<Left>{left}, right);
      if (gradient_side == kRight) Product::multiply(second_, left, Lifted<Right>{right});
    }
    if (kSumsApart && (step + 1) % ceil_div(kDepthApart, Left::kDepth) == 0) {
      sums_.for_each([&](float& sum, int r, int c) HIPATTN_LAMBDA {
        second_.at[r][c] += sum;
        sum = 0;
      });
    }
  }

  // Call it once, after the last step.
  HIPATTN_DEVICE const Sums& finish() {
    if constexpr (kSumsApart || kLifts) {
      sums_.for_each([&](float& sum, int r, int c)
                         HIPATTN_LAMBDA { sum += second_.at[r][c] * (kLifts ? 1 / kLift : 1); });
    }
    return sums_;
  }

 private:
  template <class Operand>
  struct Lifted : Operand {
    HIPATTN_DEVICE Lifted from(int index, int depth) const { return {Operand::from(index, depth)}; }
    HIPATTN_DEVICE Chunk<DType::f16> read(int index, int depth) const {
      constexpr int kLength = kChunkLength<DType::f16>;
      constexpr uint16_t kExponent = 0x7c00;
      const Chunk<DType::f16> given = Operand::read(index, depth);
      float values[kLength];
      HIPATTN_UNROLL
      for (int e = 0; e < kLength; ++e) {
        values[e] = (given[e] & kExponent) == 0 ? half_to_float(given[e]) * kLift : 0;
      }
      return round_run<DType::f16, kLength>(values);
    }
  };

  Sums sums_{};
  Sums second_{};
};

}  // namespace hipattn::kernels
