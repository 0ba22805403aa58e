// Makes the output a true mean of the values, although the product takes rounded weights.
//
// Divided by the sum of the unrounded weights, the output is off by a share of whatever the values have in
// common. Backward's rowsum(dO * O) inherits that, and over rows with equal weights it adds up in dK. Plain
// ops do the same, unless a bias of a finer type keeps their softmax in that type.
#pragma once

#include "hip/attention/softmax.h"

namespace hipattn::kernels {

template <class Product, class Scores>
class RoundedWeights {
  static constexpr DType kType = Product::kKind.dtype;

 public:
  // Call it whenever the softmax rescales its sums.
  template <class Factors>
  HIPATTN_DEVICE void rescale(const Factors& factors) {
    HIPATTN_UNROLL
    for (int r = 0; r < Scores::kRowSlots; ++r) excess_[r] *= factors.of_row[r];
  }

  HIPATTN_DEVICE void add(const Scores& weights) {
    HIPATTN_UNROLL
    for (int r = 0; r < Scores::kRowSlots; ++r) {
      HIPATTN_UNROLL
      for (int c = 0; c < Scores::kColumnSlots; c += 2) {
        const float first = weights.at[r][c], second = weights.at[r][c + 1];
        const Run<kType, 2> pair{Product::kKind.is_matrix() ? pack_operand<kType>(first, second)
                                                            : pack<kType>(first, second)};
        excess_[r] += (to_float<kType>(pair[0]) - first) + (to_float<kType>(pair[1]) - second);
      }
    }
  }

  HIPATTN_DEVICE float& lane_excess(int r) { return excess_[r]; }

  // The whole wavefront must call it.
  template <class Softmax, class Out>
  HIPATTN_DEVICE void renormalize(const Softmax& softmax, Out& out) const {
    HIPATTN_UNROLL
    for (int r = 0; r < Scores::kRowSlots; ++r) {
      const float sum = softmax.total(r).sum;
      const float excess = Scores::reduce_row(excess_[r], Plus{});
      const float factor = sum > 0 ? sum / (sum + excess) : 1;
      HIPATTN_UNROLL
      for (float& value : out.at[r]) value *= factor;
    }
  }

 private:
  float excess_[Scores::kRowSlots] = {};
};

}  // namespace hipattn::kernels
