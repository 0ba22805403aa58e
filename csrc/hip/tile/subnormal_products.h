// Makes subnormal fp16 operands count on matrix units that read them as 0.
//
// A product notes which of its fragments hold a subnormal, with no branch and no more matrix instructions.
// The terms that those lost are added afterwards. With ' for an operand's subnormals alone, scaled into the
// normal range by L, they are exactly
//
//   (left' x right + left x right') / L + left' x right' / L^2
//
// A sum that no subnormal feeds gains zeros, so its bits don't depend on the rest of the tile.
#pragma once

#include "hip/arch/hints.h"
#include "hip/arch/subnormal_halves.h"

namespace hipattn::kernels {

// One of the three products above.
template <DType Type>
struct SubnormalTerm {
  static constexpr int kCount = 3;
  int index;

  HIPATTN_DEVICE bool scales_left() const { return index != 1; }
  HIPATTN_DEVICE bool scales_right() const { return index != 0; }
  HIPATTN_DEVICE float weight() const {
    return index == 2 ? 1 / (kSubnormalScale * kSubnormalScale) : 1 / kSubnormalScale;
  }

  // An infinity is in the sums already, and would make NaN of the other side's zeros.
  template <class Fragment>
  static HIPATTN_DEVICE Fragment operand(const Fragment& fragment, bool scales) {
    return scales ? Subnormals<Type>::scaled(fragment) : Subnormals<Type>::clamped(fragment);
  }
};

// Which fragments of an operand hold a subnormal. Each step in depth has `Count` of them.
template <DType Type, int Count, int Steps>
class SubnormalFragments {
  static_assert(Count * Steps <= 32 && Count < 32);

 public:
  // The whole wavefront must call it.
  template <class Fragment>
  HIPATTN_DEVICE void note(const Fragment& fragment, int index, int step) {
    bits_ |= Subnormals<Type>::are_in(fragment) ? 1U << (step * Count + index) : 0;
  }

  HIPATTN_DEVICE bool any() const { return bits_ != 0; }

  // A bit for each fragment of the step that a term needs.
  HIPATTN_DEVICE uint32_t needed(int step, bool scales) const {
    return (scales ? bits_ >> step * Count : ~0U) & ((1U << Count) - 1);
  }

 private:
  uint32_t bits_ = 0;
};

// `left_at(block, step)` and `right_at(span, step)` give the product's fragments again.
template <class Atom, class Tile, DType Type, int Blocks, int Spans, int Steps, class LeftAt, class RightAt>
HIPATTN_DEVICE void add_subnormal_products(Tile& tile, SubnormalFragments<Type, Blocks, Steps> in_left,
                                           SubnormalFragments<Type, Spans, Steps> in_right,
                                           const LeftAt& left_at, const RightAt& right_at) {
  using Term = SubnormalTerm<Type>;
  constexpr int kSlots = Atom::kSlotsPerSpan;
  if (!HIPATTN_RARELY(in_left.any() || in_right.any()) || !Subnormals<Type>::are_flushed()) return;
  HIPATTN_NO_UNROLL
  for (int index = 0; index < Steps * Term::kCount; ++index) {
    const int step = index / Term::kCount;
    const Term term{index % Term::kCount};
    const uint32_t blocks = in_left.needed(step, term.scales_left());
    const uint32_t spans = in_right.needed(step, term.scales_right());
    if (blocks == 0 || spans == 0) continue;
    HIPATTN_UNROLL
    for (int span = 0; span < Spans; ++span) {
      if ((spans >> span & 1) == 0) continue;
      const auto right = Term::operand(right_at(span, step), term.scales_right());
      HIPATTN_UNROLL
      for (int block = 0; block < Blocks; ++block) {
        if ((blocks >> block & 1) == 0) continue;
        struct {
          float at[1][kSlots];
        } products{};
        Atom::multiply(products, 0, 0, Term::operand(left_at(block, step), term.scales_left()), right);
        HIPATTN_UNROLL
        for (int slot = 0; slot < kSlots; ++slot) {
          float& sum = tile.at[block][span * kSlots + slot];
          sum = fused_multiply_add(products.at[0][slot], term.weight(), sum);
        }
      }
    }
  }
}

}  // namespace hipattn::kernels
