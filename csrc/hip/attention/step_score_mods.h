// What softcap and dropout add to a step of backward's pipeline. No wavefront has VGPRs for a third tile
// beside P and dP.
//
// So a wavefront that computes both products does that first, and applies the softcap's slope and dropout
// straight to dP. In a pair, one number for each score, its factor, carries them from one wavefront to the
// other: P times the slope, negated where dropout struck.
#pragma once

#include "hip/attention/step_gradients.h"

namespace hipattn::kernels {

// For the tile from `first`. `Step` is a StepGradients, and `Head` has the step's flags, mods, terms and
// side.
template <class Step, class Scores, class Head>
class StepScoreMods {
 public:
  HIPATTN_DEVICE StepScoreMods(const AttentionArgs& args, Head& head, int first, float unit, bool is_edge)
      : args_(args), head_(head), first_(first), unit_(unit), is_edge_(is_edge) {}

  // In a wavefront that has both products: from S and dP to the P that dropout kept, and dS.
  template <bool OwnsKeys>
  HIPATTN_DEVICE void differentiate(Scores& weights, Scores& grads, int next) const {
    KeptBits<Scores> kept;
    if (HIPATTN_RARELY(has(kDrops))) {
      const float keep_scale = reread(args_).dropout.keep_scale;
      head_.mods.dropout().draw(first_, [&](bool is_kept, int r, int c) HIPATTN_LAMBDA {
        if constexpr (OwnsKeys) kept.note(is_kept, r, c);
        grads.at[r][c] = after_dropout(grads.at[r][c], is_kept, head_.terms.terms(r, c), keep_scale);
      });
    }
    Step::subtract_delta(grads, head_.terms);
    head_.mods.cap(weights, head_.flags);
    if (HIPATTN_RARELY(has(kSoftcap))) pass_through_cap(grads, weights, reread(args_).softcap);
    bias_and_weigh(weights);
    head_.mods.fetch(next, head_.next_flags);
    Step::differentiate(grads, head_.terms, OwnWeights<Scores>{weights}, hides_scores(),
                        head_.terms.has_saturated_row(), has(kSoftcap));
    if (OwnsKeys && HIPATTN_RARELY(has(kDrops))) kept.strike(weights);
  }

  // In the first of a pair: from S to the P that dropout kept, and the factors for the other.
  template <bool IsResident, bool OwnsKeys>
  HIPATTN_DEVICE void share_factors(const SharedWeights<Scores>& shared, Scores& scores) const {
    head_.mods.cap(scores, head_.flags);
    // gfx11 has no VGPRs for the shorter way.
    if (IsResident && kFamily != Family::rdna3 && head_.flags.unusual(~kScalesFirst) == kSoftcap &&
        !HIPATTN_RARELY(head_.terms.has_subtrahend() || head_.terms.has_saturated_row()))
      return weigh_capped(shared, scores, head_.terms.offsets(), unit_, args_.softcap);
    if (HIPATTN_RARELY(has(kSoftcap))) write_slopes(shared, scores, reread(args_).softcap);
    bias_and_weigh(scores);
    if (HIPATTN_RARELY(has(kDrops))) {
      head_.mods.dropout().draw(first_, [&](bool is_kept, int r, int c) HIPATTN_LAMBDA {
        scores.at[r][c] = is_kept ? scores.at[r][c] : -scores.at[r][c];
      });
    }
    if (!HIPATTN_RARELY(has(kSoftcap))) {
      shared.write_all(scores);
    } else if (hides_scores() || head_.terms.has_saturated_row()) {
      weigh_slopes<true>(shared, scores, head_.terms);
    } else {
      weigh_slopes<false>(shared, scores, head_.terms);
    }
    if (OwnsKeys && HIPATTN_RARELY(has(kDrops)))
      scores.for_each([](float& weight, int, int) HIPATTN_LAMBDA { weight = weight < 0 ? 0 : weight; });
  }

  // In the second.
  template <class Factors>
  HIPATTN_DEVICE void drop_by_sign(const Factors& factors, Scores& grads) const {
    if (!HIPATTN_RARELY(has(kDrops))) return;
    const float keep_scale = reread(args_).dropout.keep_scale;
    Step::for_each_weight(factors, grads, recomputed(lane_index()),
                          [&](float& grad, float factor, int r, int c) HIPATTN_LAMBDA {
                            grad = after_dropout(grad, factor > 0, head_.terms.terms(r, c), keep_scale);
                          });
  }

 private:
  HIPATTN_DEVICE bool has(uint32_t flag) const { return head_.flags.has(flag); }
  HIPATTN_DEVICE bool hides_scores() const { return is_edge_ || has(kHides); }

  // From capped scores to P.
  HIPATTN_DEVICE void bias_and_weigh(Scores& scores) const {
    head_.mods.bias(scores, first_, head_.flags);
    if (HIPATTN_RARELY(has(kFineBias))) make_nans_packable<Step::kType>(scores);
    if (HIPATTN_RARELY(is_edge_)) apply_window_mask(head_.side.place(first_), scores);
    if (HIPATTN_RARELY(head_.terms.has_subtrahend())) Step::subtract(scores, head_.terms);
    Step::weigh(scores, head_.terms.offsets(), unit_, [](int, int) HIPATTN_LAMBDA {});
  }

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

  const AttentionArgs& args_;
  Head& head_;
  int first_;
  float unit_;
  bool is_edge_;  // the window hides some of the wavefront's scores
};

}  // namespace hipattn::kernels
