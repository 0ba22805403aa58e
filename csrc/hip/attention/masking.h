// What happens to a tile of scores before the softmax, in order: scale, softcap, ALiBi, masks, window.
// A causal mask is a window whose right side is 0: see apply_window_mask, and keys_seen_by in sequence.h.
//
// A `Place` says where the tile lies, so that one code serves tiles of queries by keys and of keys by
// queries. For row slot r and column slot c it gives `query(r, c)`, `head(r, c)`, `key(r, c)` and
// `is_visible(r, c)`.
#pragma once

#include "hip/arch/hints.h"
#include "hip/attention/query_tile.h"
#include "hip/attention/tile_map.h"

namespace hipattn::kernels {

// A wavefront's rows of a QueryTile, by the keys from `first_key`.
template <class Scores>
class QueriesByKeys {
 public:
  static constexpr bool kOwnsKeys = false;

  template <class Tile>
  HIPATTN_DEVICE QueriesByKeys(const AttentionArgs& args, const Tile& tile, int first_row, int first_key,
                               int /*streamed_head*/ = 0)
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
  } else if (args.has(kScalesFirst)) {
    scores.for_each([&](float& s, int, int) HIPATTN_LAMBDA { s *= args.scale; });
  }
}

// As cap - 2 cap / (e^2x + 1), in a third of the instructions. It is off by up to 2^-21 of the cap, which
// under kModerateSoftcap is far less than a 16-bit weight's rounding.
template <class Scores>
HIPATTN_DEVICE void cap_moderately(Scores& scores, float cap, float unit) {
  scores.for_each([&](float& s, int, int) HIPATTN_LAMBDA {
    const float exponential = fast_exp2(unpaired(s * unit));
    s = unpaired(fused_multiply_add(fast_reciprocal(unpaired(exponential + 1)), -2 * cap, cap));
  });
}

// `slope_of(row slot)` gives a slope.
template <class Scores, class Place, class SlopeOf>
HIPATTN_DEVICE void add_alibi(const Sequence& sequence, const Place& place, Scores& scores,
                              const SlopeOf& slope_of) {
  HIPATTN_UNROLL
  for (int r = 0; r < Scores::kRowSlots; ++r) {
    const float slope = slope_of(r);
    const int ahead = place.query(r, 0) + sequence.diagonal - place.key(r, 0);
    const auto first = static_cast<float>(Place::kOwnsKeys ? ahead : -ahead);
    HIPATTN_UNROLL
    for (int c = 0; c < Scores::kColumnSlots; ++c) {
      const float distance = first + static_cast<float>(Scores::past_first_column(c));
      scores.at[r][c] = fused_multiply_add(slope, -magnitude(distance), scores.at[r][c]);
    }
  }
}

// Places past the end read the last query's or key's element.
template <class Value, class Place>
HIPATTN_DEVICE Value mask_element(const HeadsView& mask, const Sequence& sequence, const Place& place, int r,
                                  int c) {
  const int query = min_of(place.query(r, c), sequence.queries.length - 1);
  const int key = min_of(place.key(r, c), sequence.keys.length - 1);
  return static_cast<const Value*>(
      mask.data)[mask.offset(sequence.index, query, place.head(r, c)) + key * mask.column_stride];
}

// Calls `apply(score, mask element)`.
template <class Value, class Scores, class Place, class Apply>
HIPATTN_DEVICE void for_each_mask_element(const HeadsView& mask, const Sequence& sequence, const Place& place,
                                          Scores& scores, const Apply& apply) {
  scores.for_each([&](float& s, int r, int c) HIPATTN_LAMBDA {
    apply(s, mask_element<Value>(mask, sequence, place, r, c));
    constexpr int kBatch = kFamily == Family::rdna4 ? 4 : 8;  // as VGPRs allow
    if ((c + 1) % kBatch == 0) end_batch_of_loads();
  });
}

// -inf hides a key whatever its score is, even NaN.
HIPATTN_DEVICE float with_bias(float score, float bias) { return bias == -kInfinity ? bias : score + bias; }

// As a loop, for kernels that have no VGPRs for more than a few addresses. VGPRs can't be indexed, so each
// round takes the first columns and puts them last.
template <class Scores, class Place>
HIPATTN_DEVICE void add_float_mask(const HeadsView& mask, const Sequence& sequence, const Place& place,
                                   Scores& scores) {
  constexpr int kAtOnce = min_of(4, 8 / Scores::kRowSlots);
  HIPATTN_NO_UNROLL
  for (int first = 0; first < Scores::kColumnSlots; first += kAtOnce) {
    HIPATTN_UNROLL
    for (int r = 0; r < Scores::kRowSlots; ++r) {
      float biased[kAtOnce];
      HIPATTN_UNROLL
      for (int c = 0; c < kAtOnce; ++c)
        biased[c] = with_bias(scores.at[r][c], mask_element<float>(mask, sequence, place, r, first + c));
      HIPATTN_UNROLL
      for (int c = 0; c < Scores::kColumnSlots; ++c) {
        const int from = c + kAtOnce;
        scores.at[r][c] = from < Scores::kColumnSlots ? scores.at[r][from] : biased[from % kAtOnce];
      }
    }
  }
}

// For this and the next, the sequence must have a query and a key.
template <class Scores, class Place>
HIPATTN_DEVICE void apply_mask(const HeadsView& mask, const Sequence& sequence, const Place& place,
                               Scores& scores) {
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

// Only blocks that cut through a wavefront's tile need it, so it is a loop, which compiles sooner.
template <class Scores, class Place>
HIPATTN_DEVICE void apply_block_mask(const BlockView& blocks, const Sequence& sequence, const Place& place,
                                     Scores& scores) {
  static_assert(Scores::kColumnSlots <= 32);
  const auto block_of = [&](int c) HIPATTN_LAMBDA {
    return Place::kOwnsKeys ? blocks.rows.quotient(place.query(0, c)) : blocks.keys.quotient(place.key(0, c));
  };
  const bool is_one_block = !any_lane(block_of(0) != block_of(Scores::kColumnSlots - 1));
  const int lookups = is_one_block ? 1 : Scores::kColumnSlots;
  HIPATTN_UNROLL
  for (int r = 0; r < Scores::kRowSlots; ++r) {
    uint32_t shown = 0;
    HIPATTN_NO_UNROLL
    for (int c = 0; c < lookups; ++c) {
      const int query = min_of(place.query(r, c), sequence.queries.length - 1);
      const int key = min_of(place.key(r, c), sequence.keys.length - 1);
      shown |= min_of(whole_word(blocks.holding(sequence.index, place.head(r, c), query, key)), 1U) << c;
    }
    if (is_one_block) shown = 0 - shown;
    HIPATTN_UNROLL
    for (int c = 0; c < Scores::kColumnSlots; ++c)
      scores.at[r][c] = (shown >> c & 1U) != 0 ? scores.at[r][c] : -kInfinity;
  }
}

template <class Scores>
HIPATTN_DEVICE void hide_all(Scores& scores) {
  scores.for_each([](float& s, int, int) HIPATTN_LAMBDA { s = -kInfinity; });
}

template <class Scores, class Place>
HIPATTN_DEVICE void apply_window_mask(const Place& place, Scores& scores) {
  scores.for_each([&](float& s, int r, int c)
                      HIPATTN_LAMBDA { s = place.is_visible(r, c) ? s : -kInfinity; });
}

}  // namespace hipattn::kernels
