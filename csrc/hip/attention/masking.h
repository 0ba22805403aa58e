// What happens to a tile of scores before the softmax, in order: scale, softcap, ALiBi, mask, window.
// A causal mask is a window whose right side is 0: see apply_window_mask, and keys_seen_by in sequence.h.
//
// A `Place` says where the tile lies, so that one code serves tiles of queries by keys and of keys by
// queries. For row slot r and column slot c it gives `query(r, c)`, `head(r, c)`, `key(r, c)` and
// `is_visible(r, c)`.
#pragma once

#include "hip/arch/hints.h"
#include "hip/attention/query_tile.h"

namespace hipattn::kernels {

// A wavefront's rows of a QueryTile, by the keys from `first_key`.
template <class Scores>
class QueriesByKeys {
 public:
  template <class Tile>
  HIPATTN_DEVICE QueriesByKeys(const AttentionArgs& args, const Tile& tile, int first_row, int first_key)
      : first_key_(recomputed(first_key + Scores::column(0))) {
    HIPATTN_UNROLL
    for (int r = 0; r < Scores::kRowSlots; ++r) {
      rows_[r] = tile.at(recomputed(first_row + Scores::row(r)));
      keys_[r] = keys_seen_by(args, tile.sequence(), rows_[r].position, rows_[r].position);
    }
  }

  HIPATTN_DEVICE int query(int r, int /*c*/) const { return rows_[r].position; }
  HIPATTN_DEVICE int head(int r, int /*c*/) const { return rows_[r].head; }
  HIPATTN_DEVICE int key(int /*r*/, int c) const { return first_key_ + Scores::past_first_column(c); }
  HIPATTN_DEVICE bool is_visible(int r, int c) const { return keys_[r].contains(key(r, c)); }

 private:
  QueryRow rows_[Scores::kRowSlots];
  Range keys_[Scores::kRowSlots];
  int first_key_;  // the lane's
};

// Accurate to a few ulp. Near 0 the exponential form cancels, so a Pade approximant stands in for it.
HIPATTN_DEVICE float hyperbolic_tangent(float x) {
  const float size = magnitude(x);
  const float square = x * x;
  const bool is_small = size < 0.7F;
  const float numerator = is_small ? size * square * fused_multiply_add(square, 14, 315) : 2;
  // Both are computed first, since AMD's compiler would otherwise branch.
  const float polynomial = fused_multiply_add(fused_multiply_add(square, 15, 420), square, 945);
  const float exponential = fast_exp2(size * (2 * kLog2OfE)) + 1;
  const float denominator = is_small ? polynomial : exponential;
  const float result = fused_multiply_add(-numerator, fast_reciprocal(denominator), is_small ? size : 1);
  return x < 0 ? -result : result;
}

template <class Scores>
HIPATTN_DEVICE void scale_and_cap(const AttentionArgs& args, Scores& scores) {
  if (args.softcap > 0) {
    const float inner = args.scale / args.softcap;
    scores.for_each([&](float& s, int, int c) HIPATTN_LAMBDA {
      s = args.softcap * hyperbolic_tangent(s * inner);
      // Interleaved, all of them would take more VGPRs than there are beside a wide head.
      if (c % 2 == 1) end_batch_of_loads();
    });
  } else if (args.scales_first) {
    scores.for_each([&](float& s, int, int) HIPATTN_LAMBDA { s *= args.scale; });
  }
}

// Calls `apply(score, mask element)`. Places past the end read the last query's or key's element.
template <class Value, class Scores, class Place, class Apply>
HIPATTN_DEVICE void for_each_mask_element(const HeadsView& mask, const Sequence& sequence, const Place& place,
                                          Scores& scores, const Apply& apply) {
  const auto* data = static_cast<const Value*>(mask.data);
  scores.for_each([&](float& s, int r, int c) HIPATTN_LAMBDA {
    const int query = min_of(place.query(r, c), sequence.queries.length - 1);
    const int key = min_of(place.key(r, c), sequence.keys.length - 1);
    apply(s, data[mask.offset(sequence.index, query, place.head(r, c)) + key * mask.column_stride]);
    if (c % 8 == 7) end_batch_of_loads();
  });
}

// -inf hides a key whatever its score is, even NaN.
HIPATTN_DEVICE float with_bias(float score, float bias) { return bias == -kInfinity ? bias : score + bias; }

// The sequence must have a query and a key.
template <class Scores, class Place>
HIPATTN_DEVICE void add_biases(const AttentionArgs& args, const Sequence& sequence, const Place& place,
                               Scores& scores) {
  if (args.alibi_slopes.data != nullptr) {
    scores.for_each([&](float& s, int r, int c) HIPATTN_LAMBDA {
      const auto distance = static_cast<float>(place.query(r, c) + sequence.diagonal - place.key(r, c));
      s = fused_multiply_add(args.alibi_slopes.at(sequence.index, place.head(r, c)), -magnitude(distance), s);
    });
  }
  const HeadsView& mask = args.mask;
  if (mask.data == nullptr) return;
  if (mask.dtype == DType::boolean) {
    for_each_mask_element<uint8_t>(mask, sequence, place, scores,
                                   [](float& s, uint8_t visible)
                                       HIPATTN_LAMBDA { s = visible != 0 ? s : -kInfinity; });
  } else if (mask.dtype == DType::f32) {
    for_each_mask_element<float>(mask, sequence, place, scores,
                                 [](float& s, float bias) HIPATTN_LAMBDA { s = with_bias(s, bias); });
  } else {
    const bool is_half = mask.dtype == DType::f16;
    for_each_mask_element<uint16_t>(
        mask, sequence, place, scores, [&](float& s, uint16_t bits) HIPATTN_LAMBDA {
          s = with_bias(s, is_half ? to_float<DType::f16>(bits) : to_float<DType::bf16>(bits));
        });
  }
}

template <class Scores, class Place>
HIPATTN_DEVICE void apply_window_mask(const Place& place, Scores& scores) {
  scores.for_each([&](float& s, int r, int c)
                      HIPATTN_LAMBDA { s = place.is_visible(r, c) ? s : -kInfinity; });
}

}  // namespace hipattn::kernels
