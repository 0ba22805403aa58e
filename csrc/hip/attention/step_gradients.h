// The arithmetic between the products of backward's pipeline. `Terms` is of step_terms.h.
// P, and with it dS, carries kLog2WeightScale.
#pragma once

#include "hip/attention/score_gradients.h"

namespace hipattn::kernels {

// Four consecutive slots of a lane's P.
struct alignas(kChunkBytes) WeightRun {
  static constexpr int kLength = 4;
  float at[kLength];
};

// P, in the VGPRs of the wavefront that computed it.
template <class Scores>
struct OwnWeights {
  const Scores& scores;

  HIPATTN_DEVICE WeightRun run(int r, int c, int /*lane*/ = 0) const {
    const float* first = &scores.at[r][c];
    return {{first[0], first[1], first[2], first[3]}};
  }
};

// P, on its way through LDS. Both wavefronts of a pair lay it out alike, so a lane reads just what its twin
// wrote.
template <class Scores>
class SharedWeights {
 public:
  // `lds` holds the whole workgroup's rows.
  HIPATTN_DEVICE SharedWeights(char* lds, int first_row)
      : runs_(reinterpret_cast<WeightRun*>(lds) + first_row * Scores::kColumns / WeightRun::kLength) {}

  HIPATTN_DEVICE WeightRun& run(int r, int c, int lane = lane_index()) const {
    return runs_[(r * Scores::kColumnSlots + c) / WeightRun::kLength * kWaveSize + lane];
  }

  HIPATTN_DEVICE void write_all(Scores weights) const {
    weights.for_each([&](float, int r, int c) HIPATTN_LAMBDA {
      if (c % WeightRun::kLength == 0) run(r, c) = OwnWeights<Scores>{weights}.run(r, c);
    });
  }
  HIPATTN_DEVICE Scores read_all(int lane = lane_index()) const {
    Scores weights;
    weights.for_each([&](float& weight, int r, int c) HIPATTN_LAMBDA {
      weight = run(r, c - c % WeightRun::kLength, lane).at[c % WeightRun::kLength];
    });
    return weights;
  }

 private:
  WeightRun* runs_;
};

template <class Product, class Scores>
struct StepGradients {
  static constexpr DType kType = Product::kKind.dtype;
  static constexpr bool kScalesGradOut = scales_grad_out(Product::kKind);

  // From S to P, in two steps: see Exponent.
  template <class Terms>
  static HIPATTN_DEVICE void subtract(Scores& scores, const Terms& rows) {
    scores.for_each([&](float& score, int r, int c)
                        HIPATTN_LAMBDA { score = unpaired(score - rows.subtrahend(r, c)); });
  }
  // Calls `done(row slot, first column slot)` after each WeightRun.
  template <class Offsets, class Done>
  static HIPATTN_DEVICE void weigh(Scores& scores, const Offsets& offsets, float unit, const Done& done) {
    scores.for_each([&](float& score, int r, int c) HIPATTN_LAMBDA {
      score = fast_exp2(fused_multiply_add(score, unit, offsets.at(r, c)));
      if ((c + 1) % WeightRun::kLength == 0) done(r, c + 1 - WeightRun::kLength);
    });
  }

  // What the product adds dP to: -delta, unless a scaled dP must be scaled first.
  template <class Terms>
  static HIPATTN_DEVICE Scores start_of_grads(const Terms& rows) {
    Scores grads;
    grads.for_each([&](float& grad, int r, int c)
                       HIPATTN_LAMBDA { grad = kScalesGradOut ? 0 : -rows.terms(r, c).delta; });
    return grads;
  }

  // From that sum to dP - delta.
  template <class Terms>
  static HIPATTN_DEVICE void subtract_delta([[maybe_unused]] Scores& grads,
                                            [[maybe_unused]] const Terms& rows) {
    if constexpr (kScalesGradOut) {
      grads.for_each([&](float& grad, int r, int c) HIPATTN_LAMBDA {
        grad = fused_multiply_add(grad, rows.terms(r, c).unscale, -rows.terms(r, c).delta);
      });
    }
  }

  // From there to dS. With `AreFactors`, see step_score_mods.h.
  template <bool AreFactors = false, class Terms, class Weights>
  static HIPATTN_DEVICE void differentiate(Scores& grads, const Terms& rows, const Weights& weights,
                                           bool is_edge, bool has_saturated_row, bool is_capped = false) {
    if (HIPATTN_RARELY(is_edge || has_saturated_row)) {
      // Reads that it shared with the usual case would all move ahead of the branch, and spill.
      for_each_weight(
          weights, grads, recomputed(lane_index()),
          [&](float& grad, float weight, int r, int c) HIPATTN_LAMBDA {
            if constexpr (AreFactors) weight = magnitude(weight);
            const RowTerms terms = rows.terms(r, c);
            const float seen = is_edge && weight == 0 ? 0 : grad;  // at a hidden key, dP may be NaN
            const bool is_settled = leads<kType>(terms, weight) && (!is_capped || terms.log2_sum == 0);
            grad = is_settled ? terms.leader_gradient() : seen;
            if constexpr (is_cdna(kFamily)) grad = unpaired(grad * weight);
          });
      // CDNA's compiler would copy the gradients in the usual case, to meet those of this one.
      if constexpr (is_cdna(kFamily)) return;
    }
    for_each_weight(weights, grads, lane_index(), [](float& grad, float weight, int, int) HIPATTN_LAMBDA {
      grad = unpaired(grad * (AreFactors ? magnitude(weight) : weight));
    });
  }

  // Before P meets a scaled dO.
  template <class Terms>
  static HIPATTN_DEVICE void unscale([[maybe_unused]] Scores& weights, [[maybe_unused]] const Terms& rows) {
    if constexpr (kScalesGradOut)
      weights.for_each([&](float& p, int r, int c) HIPATTN_LAMBDA { p *= rows.terms(r, c).unscale; });
  }

  // Calls `visit(gradient, weight, row slot, column slot)`.
  template <class Weights, class Visit>
  static HIPATTN_DEVICE void for_each_weight(const Weights& weights, Scores& grads, int lane,
                                             const Visit& visit) {
    WeightRun run{};
    grads.for_each([&](float& grad, int r, int c) HIPATTN_LAMBDA {
      if (c % WeightRun::kLength == 0) run = weights.run(r, c, lane);
      visit(grad, run.at[c % WeightRun::kLength], r, c);
    });
  }
};

}  // namespace hipattn::kernels
