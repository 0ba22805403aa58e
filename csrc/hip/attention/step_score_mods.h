// What softcap and dropout add to a step of backward's pipeline. No wavefront has VGPRs for a third tile
// beside P and dP.
//
// So a wavefront that computes both products does that first, and applies the softcap's slope and dropout
// straight to dP. In a pair, one number for each score, its factor, carries them from one wavefront to the
// other: P times the slope, negated where dropout struck.
#pragma once

#include "hip/attention/step_gradients.h"

namespace hipattn::kernels {

// `Step` is a StepGradients.
template <class Step, class Scores>
struct StepScoreMods {
  // Scales the dP in a sum that began with Step::start_of_grads, or takes it out.
  static HIPATTN_DEVICE float after_dropout(float grad, bool is_kept, const RowTerms& terms,
                                            float keep_scale) {
    const float start = Step::kScalesGradOut ? 0 : -terms.delta;
    const float kept = fused_multiply_add(grad, keep_scale, (1 - keep_scale) * start);
    return is_kept ? kept : start;
  }

  // From capped scores to P and the factors, where nothing else happens to them. It has the bits of the two
  // functions below, whose slopes wait in LDS.
  template <class Offsets>
  static HIPATTN_DEVICE void weigh_capped(const SharedWeights<Scores>& shared, Scores& scores,
                                          const Offsets& offsets, float unit, float softcap) {
    const float inverse = fast_reciprocal(softcap);
    WeightRun run{};
    scores.for_each([&](float& score, int r, int c) HIPATTN_LAMBDA {
      const float slope = softcap_slope(score, inverse);
      score = fast_exp2(fused_multiply_add(score, unit, offsets.at(r, c)));
      run.at[c % WeightRun::kLength] = magnitude(slope) * score;
      if (c % WeightRun::kLength == WeightRun::kLength - 1) shared.run(r, c) = run;
    });
  }

  static HIPATTN_DEVICE void write_slopes(const SharedWeights<Scores>& shared, Scores& capped,
                                          float softcap) {
    const float inverse = fast_reciprocal(softcap);
    const int lane = recomputed(lane_index());
    WeightRun run{};
    capped.for_each([&](float score, int r, int c) HIPATTN_LAMBDA {
      run.at[c % WeightRun::kLength] = softcap_slope(score, inverse);
      if (c % WeightRun::kLength < WeightRun::kLength - 1) return;
      shared.run(r, c, lane) = run;
      end_batch_of_loads();
    });
  }

  // Turns the slopes into the factors. A hidden key's slope may be NaN, and leaders are as in settle_leaders.
  template <bool Carefully, class Terms>
  static HIPATTN_DEVICE void weigh_slopes(const SharedWeights<Scores>& shared, Scores& weights,
                                          const Terms& rows) {
    const int lane = recomputed(lane_index());
    WeightRun run{};
    weights.for_each([&](float weight, int r, int c) HIPATTN_LAMBDA {
      if (c % WeightRun::kLength == 0) run = shared.run(r, c, lane);
      float& factor = run.at[c % WeightRun::kLength];
      factor = magnitude(factor) * weight;
      if (Carefully && (weight == 0 || (rows.terms(r, c).log2_sum == 0 &&
                                        leads<Step::kType>(rows.terms(r, c), magnitude(weight)))))
        factor = 0;
      if (c % WeightRun::kLength < WeightRun::kLength - 1) return;
      shared.run(r, c, lane) = run;
      end_batch_of_loads();
    });
  }
};

}  // namespace hipattn::kernels
