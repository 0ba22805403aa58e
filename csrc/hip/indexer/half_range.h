// Keeps each row of a product's left operand at the top of fp16's range, by a power of two. Gradients may be
// far too small or too large for fp16 as they are.
#pragma once

#include "hip/tile/elements.h"

namespace hipattn::kernels {

template <int RowSlots>
class HalfRange {
  static constexpr int kBias = 127;
  static constexpr int kTop = 14;  // the exponent that a row's largest value gets

 public:
  // Scales `left`. Where a row holds its largest value yet, its `sums` shrink to the new scale.
  template <class Left, class Sums>
  HIPATTN_DEVICE void fit(Left& left, Sums& sums) {
    HIPATTN_UNROLL
    for (int r = 0; r < RowSlots; ++r) {
      float largest = 0;
      HIPATTN_UNROLL
      for (const float value : left.at[r]) largest = larger(largest, magnitude(value));
      const int exponent =
          static_cast<int>(bit_cast<uint32_t>(Left::reduce_row(largest, Larger())) >> 23) - kBias;
      const int growth = max_of(exponent - kTop - kLeast - shifts_[r], 0);
      if (any_lane(growth > 0)) multiply(sums.at[r], power_of_two(-growth));
      shifts_[r] += growth;
      multiply(left.at[r], power_of_two(-(kLeast + shifts_[r])));
    }
  }

  template <class Sums>
  HIPATTN_DEVICE void restore(Sums& sums) const {
    HIPATTN_UNROLL
    for (int r = 0; r < RowSlots; ++r) multiply(sums.at[r], power_of_two(kLeast + shifts_[r]));
  }

 private:
  static constexpr int kLeast = 1 - kBias;

  // 0 if it would be subnormal.
  static HIPATTN_DEVICE float power_of_two(int exponent) {
    return bit_cast<float>(static_cast<uint32_t>(max_of(exponent + kBias, 0)) << 23);
  }

  template <int Count>
  static HIPATTN_DEVICE void multiply(float (&values)[Count], float factor) {
    HIPATTN_UNROLL
    for (float& value : values) value *= factor;
  }

  int shifts_[RowSlots] = {};  // a row is in units of 2^(kLeast + shift)
};

}  // namespace hipattn::kernels
