// Powers of two that scale fp16 operands to the top of their range. Small gradients would otherwise lose bits
// as subnormals, or be flushed on gfx90a, and large ones would overflow. A power of two changes no other bit.
#pragma once

#include "hip/arch/hints.h"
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

// Scales each row of a stream of left operands by what its largest value so far allows, as online softmax
// does.
template <class Operand, bool Enabled>
class RowScales {
 public:
  HIPATTN_DEVICE RowScales() {
    HIPATTN_UNROLL
    for (PowerOfTwo& scale : scales_) scale = {Enabled ? PowerOfTwo::kMost : 0};
  }

  // `sums` holds the products of the earlier operands.
  template <class Sums>
  HIPATTN_DEVICE void apply(Operand& operand, Sums& sums) {
    if constexpr (Enabled) {
      float sizes[Operand::kRowSlots] = {};
      operand.for_each([&](float value, int r, int)
                           HIPATTN_LAMBDA { sizes[r] = larger(sizes[r], magnitude(value)); });
      bool overflows = false;
      HIPATTN_UNROLL
      for (int r = 0; r < Operand::kRowSlots; ++r) overflows |= sizes[r] * scales_[r].up() >= kLimit;
      if (HIPATTN_RARELY(any_lane(overflows))) {
        HIPATTN_UNROLL
        for (int r = 0; r < Operand::kRowSlots; ++r) {
          const float size = Operand::reduce_row(sizes[r], Larger{});
          const PowerOfTwo scale =
              size * scales_[r].up() >= kLimit ? PowerOfTwo::for_size(size * kHeadroom) : scales_[r];
          const float factor = PowerOfTwo{scales_[r].exponent - scale.exponent}.down();
          HIPATTN_UNROLL
          for (float& sum : sums.at[r]) sum *= factor;
          scales_[r] = scale;
        }
      }
      operand.for_each([&](float& value, int r, int) HIPATTN_LAMBDA { value *= scales_[r].up(); });
    }
  }

  HIPATTN_DEVICE float undo(int r) const { return scales_[r].down(); }

 private:
  static constexpr float kLimit = 0x1p15F;
  static constexpr float kHeadroom = 4;  // for later values, so that the sums are seldom rescaled

  PowerOfTwo scales_[Operand::kRowSlots];
};

}  // namespace hipattn::kernels
