// Online softmax.
//
// A weight is 2^((score - max) * unit + boost). Subtracting first is exact for the largest score, however
// large: fusing a rounded `max * unit` into the multiplication would be off by up to 64 at logits of 1e9, and
// overflow.
#pragma once

#include "hip/attention/args.h"
#include "hip/tile/elements.h"

namespace hipattn::kernels {

// fp16 weights use the top of their range, because gfx90a's matrix units flush those under 2^-14 to zero.
template <DType Type>
inline constexpr int kWeightBoost = Type == DType::f16 ? 15 : 0;
template <DType Type>
inline constexpr float kWeightUnboost = 1.0F / (1 << kWeightBoost<Type>);

// The max of a row that has seen nothing. It is finite, so that subtracting it from -inf gives no NaN.
inline constexpr float kLowest = -3.4028234663852886e38F;

template <DType Type, class Scores>
class OnlineSoftmax {
  static constexpr int kRows = Scores::kRowSlots;

 public:
  HIPATTN_DEVICE explicit OnlineSoftmax(const AttentionArgs& args) : unit_(args.logit_unit() * kLog2OfE) {
    HIPATTN_UNROLL
    for (int r = 0; r < kRows; ++r) rows_[r] = {kLowest, 0};
  }

  // Turns scores into weights, and rescales `out` to the new maxima.
  template <class Out>
  HIPATTN_DEVICE void absorb(Scores& scores, Out& out) {
    float max[kRows];
    bool rises = false;
    HIPATTN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      max[r] = rows_[r].max;
      HIPATTN_UNROLL
      for (int c = 0; c < Scores::kColumnSlots; ++c) max[r] = larger(max[r], scores.at[r][c]);
      max[r] = Scores::reduce_row(max[r], Larger{});
      rises |= max[r] > rows_[r].max;
    }
    if (any_lane(rises)) {
      HIPATTN_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const float factor = fast_exp2((rows_[r].max - max[r]) * unit_);
        rows_[r] = {max[r], rows_[r].sum * factor};
        HIPATTN_UNROLL
        for (int c = 0; c < Out::kColumnSlots; ++c) out.at[r][c] *= factor;
      }
    }
    HIPATTN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      float sum = 0;
      HIPATTN_UNROLL
      for (int c = 0; c < Scores::kColumnSlots; ++c) {
        float& score = scores.at[r][c];
        score = fast_exp2(fused_multiply_add(score - max[r], unit_, kWeightBoost<Type>));
        sum = c == 0 ? score : sum + score;
      }
      rows_[r].sum += sum;
    }
  }

  // Each lane has summed its own columns so far. The whole wave must call this.
  HIPATTN_DEVICE RowSums total(int r) const {
    return {rows_[r].max, Scores::reduce_row(rows_[r].sum, Plus{})};
  }

 private:
  RowSums rows_[kRows];
  float unit_;
};

}  // namespace hipattn::kernels
