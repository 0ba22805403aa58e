// Online softmax that seldom rescales, in steps small enough to stand between matrix instructions.
//
// A row's `max` is here a reference: its largest score when it was last raised. It is raised only for a score
// whose weight would pass 2^kHeadroom times its own. Only the reference's weight is exact when rounded, so
// the headroom is small: a key that holds over 8/9 of a row is always its reference, as backward needs
// (RowTerms).
//
// Between raises the exponent is one fused multiply-add, whose rounded `max * unit` costs as much accuracy as
// one more rounding of a score. Rows past kLargestFused subtract first, as OnlineSoftmax does, and so does
// the tile that raises a row. What a row computes never depends on the wavefront's other rows.
#pragma once

#include "hip/arch/hints.h"
#include "hip/arch/schedule.h"
#include "hip/attention/softmax.h"

namespace hipattn::kernels {

template <DType Type, class Scores>
class LazySoftmax : public OnlineSoftmax<Type, Scores> {
  using Base = OnlineSoftmax<Type, Scores>;
  using Base::rows_;
  using Base::unit_;
  static constexpr int kRows = Scores::kRowSlots;
  static constexpr int kHeadroom = 3;
  static constexpr int kLog2Scale = max_of(0, kLog2WeightScale<Type> - kHeadroom);
  static constexpr float kLargestFused = 128;

 public:
  using typename Base::Factors;
  static constexpr float kFinalScale = 1 << (kLog2WeightScale<Type> - kLog2Scale);

  HIPATTN_DEVICE explicit LazySoftmax(const AttentionArgs& args) : LazySoftmax(args.logit_unit()) {}
  HIPATTN_DEVICE explicit LazySoftmax(float logit_unit) : Base(logit_unit) {
    HIPATTN_UNROLL
    for (int r = 0; r < kRows; ++r) ceilings_[r] = kNaN;
  }

  // Starts a tile's row. If it is false in any lane, the tile needs `raise` before it is weighed.
  template <class Tile>
  HIPATTN_DEVICE bool admits(const Tile& scores, int r) {
    offsets_[r] = unpaired(fused_multiply_add(-rows_[r].max, unit_, kLog2Scale));
    float peak = ceilings_[r];  // starting from a score would take two more instructions, to quiet a NaN
    HIPATTN_UNROLL
    for (const float score : scores.at[r]) peak = larger(peak, score);
    return peak <= ceilings_[r];
  }

  // The same for every row of the whole wavefront.
  template <class Tile>
  HIPATTN_DEVICE bool admits(const Tile& scores) {
    bool admitted = true;
    HIPATTN_UNROLL
    for (int r = 0; r < kRows; ++r) admitted &= admits(scores, r);
    return !any_lane(!admitted);
  }

  // After `admits` for every row, but for the first tile. The whole wavefront must call it.
  template <class Tile>
  HIPATTN_DEVICE Factors raise(Tile& scores) {
    Factors factors;
    bool rose = false;
    HIPATTN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const float peak = Scores::reduce_row(Base::fold(scores.at[r], Larger{}), Larger{});
      const bool stays = peak <= ceilings_[r];
      const float max = stays ? rows_[r].max : larger(rows_[r].max, peak);
      rose |= max > rows_[r].max && rows_[r].sum != 0;  // a first tile has nothing to rescale
      factors.of_row[r] = fast_exp2((rows_[r].max - max) * unit_);
      rows_[r] = {max, rows_[r].sum * factors.of_row[r]};
      ceilings_[r] = magnitude(max * unit_) < kLargestFused
                         ? fused_multiply_add(kHeadroom, fast_reciprocal(unit_), max)
                         : kNaN;
      offsets_[r] = stays ? offsets_[r] : kLog2Scale;
      HIPATTN_UNROLL
      for (float& score : scores.at[r]) score = unpaired(score - (stays ? 0 : max));
    }
    factors.any_rose = any_lane(rose);
    return factors;
  }

  // A weight is fast_exp2 of this, and must then be counted.
  HIPATTN_DEVICE float exponent(float score, int r) const {
    return fused_multiply_add(score, unit_, offsets_[r]);
  }
  HIPATTN_DEVICE void count(float weight, int r) { rows_[r].sum += weight; }
  template <class Tile>
  HIPATTN_DEVICE void weigh(Tile& scores) {
    scores.for_each([&](float& score, int r, int) HIPATTN_LAMBDA {
      score = fast_exp2(exponent(score, r));
      count(score, r);
    });
  }
  // Keeps the rows' additions where they stand, and out of packed instructions, which wait for the matrix
  // pipe.
  HIPATTN_DEVICE void settle() {
    HIPATTN_UNROLL
    for (int r = 0; r < kRows; ++r) pin(rows_[r].sum = unpaired(rows_[r].sum));
  }

  // Gives the sums the scale that OnlineSoftmax's have.
  template <class Out>
  HIPATTN_DEVICE void finish(Out& out) {
    out.for_each([](float& sum, int, int) HIPATTN_LAMBDA { sum *= kFinalScale; });
    finish_sums();
  }
  // The caller must then multiply the output by kFinalScale.
  HIPATTN_DEVICE void finish_sums() {
    HIPATTN_UNROLL
    for (int r = 0; r < kRows; ++r) rows_[r].sum *= kFinalScale;
  }

 private:
  float ceilings_[kRows];  // the largest score that needs no raise, or NaN if all do
  float offsets_[kRows] = {};
};

}  // namespace hipattn::kernels
