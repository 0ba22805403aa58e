// What masks, biases, softcap and dropout add to a step of backward's pipeline.
//
// One number for each score, its factor, carries all of them from P to dS, and so from one wavefront of a
// pair to the other: P times the softcap's slope, negated where dropout struck.
#pragma once

#include "hip/attention/step_gradients.h"
#include "hip/attention/stream_source.h"

namespace hipattn::kernels {

// `Step` is a StepGradients.
template <class Step, class Scores>
struct StepScoreMods {
  // Turns the softcap's slopes into the factors, and sets P to 0 where dropout struck.
  template <class Terms, class Side>
  static HIPATTN_DEVICE void make_factors(Scores& factors, Scores& weights, const Terms& rows,
                                          const Side& side, const AttentionArgs& inputs, char* keep_bits,
                                          int first) {
    factors.for_each([&](float& factor, int r, int c) HIPATTN_LAMBDA {
      const float weight = weights.at[r][c];
      const RowTerms terms = rows.terms(r, c);
      const bool is_settled = inputs.softcap > 0 && terms.log2_sum == 0 && leads<Step::kType>(terms, weight);
      factor = weight == 0 || is_settled ? 0 : magnitude(factor * weight);
    });
    if (inputs.dropout.seed.data == nullptr) return;
    const auto keeps = side.draw_dropout(keep_bits, first);
    factors.for_each([&](float& factor, int r, int c) HIPATTN_LAMBDA {
      factor = keeps(r, c) ? factor : -factor;
      weights.at[r][c] = keeps(r, c) ? weights.at[r][c] : 0;
    });
  }

  // From dP, without -delta, to dS. Under a softcap, leaders are as in settle_leaders.
  template <class Terms, class Factors>
  static HIPATTN_DEVICE void apply_factors(Scores& grads, const Terms& rows, const Factors& factors,
                                           const AttentionArgs& inputs) {
    Step::for_each_weight(factors, grads, recomputed(lane_index()),
                          [&](float& grad, float factor, int r, int c) HIPATTN_LAMBDA {
                            const RowTerms terms = rows.terms(r, c);
                            const float kept = factor > 0 ? grad * inputs.dropout.keep_scale : 0;
                            grad = fused_multiply_add(kept, Step::kScalesGradOut ? terms.unscale : 1,
                                                      -terms.delta);
                            if (inputs.softcap == 0 && leads<Step::kType>(terms, magnitude(factor)))
                              grad = terms.leader_gradient();
                            grad = factor == 0 ? 0 : grad * magnitude(factor);
                          });
  }
};

// Sets a tile's NaNs and infinities to 0, with all of a workgroup's threads.
template <DType Type, int Threads>
HIPATTN_DEVICE void clear_non_finite(const LdsBytes& tile) {
  HIPATTN_NO_UNROLL
  for (int byte = recomputed(thread_index()) * kChunkBytes; byte < tile.size; byte += Threads * kChunkBytes) {
    auto* elements = reinterpret_cast<Element<Type>*>(tile.data + byte);
    if (!HIPATTN_RARELY(holds_non_finite<Type>(Chunk<Type>::load(elements)))) continue;
    HIPATTN_NO_UNROLL
    for (int e = 0; e < kChunkLength<Type>; ++e) {
      if (!(magnitude(to_float<Type>(elements[e])) < kInfinity)) elements[e] = 0;
    }
  }
}

}  // namespace hipattn::kernels
