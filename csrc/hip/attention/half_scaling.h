// Powers of two that lift fp16 operands to the top of their range. Small gradients would otherwise lose bits
// as subnormals, or be flushed on gfx90a, and large ones would overflow. A power of two changes no other bit.
#pragma once

#include "hip/tile/elements.h"

namespace hipattn::kernels {

struct PowerOfTwo {
  int exponent = 0;

  static constexpr int kMost = 60;

  // Brings `size`, which is not negative, into [2^14, 2^15).
  static HIPATTN_DEVICE PowerOfTwo for_size(float size) {
    return {clamp_to(14 + 127 - static_cast<int>(bit_cast<uint32_t>(size) >> 23 & 0xffU), -kMost, kMost)};
  }

  HIPATTN_DEVICE float up() const { return bit_cast<float>(static_cast<uint32_t>(127 + exponent) << 23); }
  HIPATTN_DEVICE float down() const { return PowerOfTwo{-exponent}.up(); }
};

// Lifts each row of a stream of left operands by what its largest value so far allows, as online softmax
// does.
template <class Operand, bool Enabled>
class RowScales {
 public:
  HIPATTN_DEVICE RowScales() {
    HIPATTN_UNROLL
    for (PowerOfTwo& lift : lifts_) lift = {Enabled ? PowerOfTwo::kMost : 0};
  }

  // `sums` holds the products of the earlier operands.
  template <class Sums>
  HIPATTN_DEVICE void apply(Operand& operand, Sums& sums) {
    if constexpr (Enabled) {
      int drops[Operand::kRowSlots];
      bool any_drops = false;
      HIPATTN_UNROLL
      for (int r = 0; r < Operand::kRowSlots; ++r) {
        float size = 0;
        HIPATTN_UNROLL
        for (const float value : operand.at[r]) size = larger(size, magnitude(value));
        drops[r] = max_of(
            0, lifts_[r].exponent - PowerOfTwo::for_size(Operand::reduce_row(size, Larger{})).exponent);
        lifts_[r].exponent -= drops[r];
        any_drops |= drops[r] > 0;
      }
      if (any_lane(any_drops))
        sums.for_each([&](float& sum, int r, int) HIPATTN_LAMBDA { sum *= PowerOfTwo{drops[r]}.down(); });
      operand.for_each([&](float& value, int r, int) HIPATTN_LAMBDA { value *= lifts_[r].up(); });
    }
  }

  HIPATTN_DEVICE float undo(int r) const { return lifts_[r].down(); }

 private:
  PowerOfTwo lifts_[Operand::kRowSlots];
};

}  // namespace hipattn::kernels
