// Online softmax.
//
// A weight is 2^((score - max) * unit + kLog2WeightScale). Subtracting first is exact for the largest score,
// however large: fusing a rounded `max * unit` into the multiplication would be off by up to 64 at logits of
// 1e9, and overflow.
#pragma once

#include "hip/attention/args.h"
#include "hip/tile/elements.h"

namespace hipattn::kernels {

// fp16 weights use the top of their range, because gfx90a's matrix units flush those under 2^-14 to zero.
template <DType Type>
inline constexpr int kLog2WeightScale = Type == DType::f16 ? 15 : 0;
template <DType Type>
inline constexpr float kInverseWeightScale = 1.0F / (1 << kLog2WeightScale<Type>);

// The max of a row that has seen nothing. It is finite, so that subtracting it from -inf gives no NaN.
inline constexpr float kLowest = -3.4028234663852886e38F;

template <DType Type, class Scores>
class OnlineSoftmax {
  static constexpr int kRows = Scores::kRowSlots;

 public:
  HIPATTN_DEVICE explicit OnlineSoftmax(const AttentionArgs& args) : OnlineSoftmax(args.logit_unit()) {}
  HIPATTN_DEVICE explicit OnlineSoftmax(float logit_unit) : unit_(logit_unit * kLog2OfE) {
    HIPATTN_UNROLL
    for (int r = 0; r < kRows; ++r) rows_[r] = {kLowest, 0};
  }

  // Makes every row's results NaN.
  HIPATTN_DEVICE void invalidate() {
    HIPATTN_UNROLL
    for (int r = 0; r < kRows; ++r) rows_[r].sum = kNaN;
  }

  // What the sums of the earlier tiles shrink by.
  struct Factors {
    float of_row[kRows];
    bool any_rose;  // in the whole wavefront

    template <class Out>
    HIPATTN_DEVICE void apply_to(Out& out) const {
      // Around a branch, CDNA's compiler keeps a second copy of the sums, and a few sums don't repay one.
      // The factors are otherwise 1.
      if (any_rose || is_cdna(kFamily) || sizeof(out) <= 16 * sizeof(float))
        out.for_each([&](float& sum, int r, int) HIPATTN_LAMBDA { sum *= of_row[r]; });
    }
  };

  template <class Tile>
  HIPATTN_DEVICE Factors raise_maxima(const Tile& scores) {
    Factors factors;
    bool rose = false;
    HIPATTN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const float max = larger(rows_[r].max, Scores::reduce_row(fold(scores.at[r], Larger{}), Larger{}));
      rose |= max > rows_[r].max;
      factors.of_row[r] = fast_exp2((rows_[r].max - max) * unit_);
      rows_[r].max = max;
    }
    factors.any_rose = any_lane(rose);
    return factors;
  }

  // Turns scores into weights, after raise_maxima.
  template <class Tile>
  HIPATTN_DEVICE void weigh(Tile& scores, const Factors& factors) {
    scores.for_each([&](float& score, int r, int) HIPATTN_LAMBDA {
      score = fast_exp2(fused_multiply_add(score - rows_[r].max, unit_, kLog2WeightScale<Type>));
    });
    HIPATTN_UNROLL
    for (int r = 0; r < kRows; ++r)
      rows_[r].sum = fused_multiply_add(rows_[r].sum, factors.of_row[r], fold(scores.at[r], Plus{}));
  }

  // For a tile that is then weighed in parts, with factors of 1.
  HIPATTN_DEVICE void shrink_sums(const Factors& factors) {
    HIPATTN_UNROLL
    for (int r = 0; r < kRows; ++r) rows_[r].sum *= factors.of_row[r];
  }

  HIPATTN_DEVICE float& lane_sum(int r) { return rows_[r].sum; }

  // Each lane has summed its own columns so far. The whole wavefront must call this.
  HIPATTN_DEVICE RowSums total(int r) const {
    return {rows_[r].max, Scores::reduce_row(rows_[r].sum, Plus{})};
  }

 protected:
  // A long row goes in two chains, so that each step need not wait for the last.
  template <int Count, class Combine>
  static HIPATTN_DEVICE float fold(const float (&values)[Count], const Combine& combine) {
    constexpr int kChains = Count > 16 ? 2 : 1;
    float chains[kChains];
    HIPATTN_UNROLL
    for (int c = 0; c < Count; ++c)
      chains[c % kChains] = c < kChains ? values[c] : combine(chains[c % kChains], values[c]);
    return kChains == 1 ? chains[0] : combine(chains[0], chains[kChains - 1]);
  }

  RowSums rows_[kRows];
  float unit_;
};

}  // namespace hipattn::kernels
