// Sums weight * relu(q . k) over a token's heads, for one wavefront's keys, with the tile product. Keys are
// the rows and heads the columns, so the sum stays in a lane until the token ends.
//
//   clear_dots(), multiply(keys, heads) for each slice, add_heads(weights)     for each kStepHeads heads
//   take(totals)                                                               for each token
#pragma once

#include "hip/arch/hints.h"
#include "hip/indexer/traits.h"

namespace hipattn::kernels {

// Twice relu(x), in one instruction on every target. Unlike a maximum, it keeps a NaN.
HIPATTN_DEVICE float doubled_relu(float x) { return unpaired(x + magnitude(x)); }

// Twice a token's sum, as its score. Where float32 was rounded, an infinity may stand for a finite value past
// fp16's range, and so becomes NaN.
template <int Variant>
HIPATTN_DEVICE float score_from(float doubled, float key_scale, float scale) {
  if constexpr (Variant == kStoredAsF32) doubled = fused_multiply_add(doubled, 0, doubled);
  return doubled * key_scale * (0.5F * scale);
}

// A lane's part of one token's score, for each of its keys.
template <class Traits, bool AvoidsPacking = false>
class KeyTotals {
  using Product = typename Traits::Product;
  using Keys = Accumulator<Product, Traits::kWaveKeys, kStepHeads>;
  static constexpr int kPeers = Product::kLanesPerRow;
  static_assert((Keys::kRowSlots & (Keys::kRowSlots - 1)) == 0, "fold halves the rows");

 public:
  static constexpr int kOwnedKeys = ceil_div(Keys::kRowSlots, kPeers);

  // The keys whose totals this lane takes. One that is not below kWaveKeys is none.
  static HIPATTN_DEVICE int owned_key(int index) {
    return Keys::row(lane_index() / Product::kFirstRowPeer % kPeers + index * kPeers);
  }

  HIPATTN_DEVICE void add(int row_slot, float weight, float dot) {
    float& sum = sums_[row_slot];
    if constexpr (AvoidsPacking) {
      // A packed instruction can't run beside another wavefront's product.
      sum = unpaired(fused_multiply_add(weight, dot + magnitude(dot), sum));
    } else {
      sum = fused_multiply_add(weight, doubled_relu(dot), sum);
    }
  }

  // Gives twice each sum, and starts the next token.
  HIPATTN_DEVICE void take(float (&totals)[kOwnedKeys]) {
    fold<1, Keys::kRowSlots>();
    HIPATTN_UNROLL
    for (int index = 0; index < kOwnedKeys; ++index) totals[index] = sums_[index];
    HIPATTN_UNROLL
    for (float& sum : sums_) sum = 0;
  }

 private:
  // Two peers split their `Count` rows between them, which takes half the exchanges of summing all in both.
  template <int Peer, int Count>
  HIPATTN_DEVICE void fold() {
    if constexpr (Peer < kPeers) {
      constexpr int kMask = Peer * Product::kFirstRowPeer;
      constexpr int kKept = max_of(1, Count / 2);
      const bool keeps_odd = (lane_index() & kMask) != 0;
      HIPATTN_UNROLL
      for (int r = 0; r < kKept; ++r) {
        const float even = sums_[2 * r];
        const float odd = sums_[Count == 1 ? 0 : 2 * r + 1];
        const uint32_t received = exchange<kMask>(bit_cast<uint32_t>(keeps_odd ? even : odd));
        sums_[r] = (keeps_odd ? odd : even) + bit_cast<float>(received);
      }
      fold<2 * Peer, kKept>();
    }
  }

  float sums_[Keys::kRowSlots] = {};
};

template <class Traits>
class HeadSums : public KeyTotals<Traits, Traits::kTiles.is_pipelined> {
  using Product = typename Traits::Product;
  using Dots = Accumulator<Product, Traits::kWaveKeys, kStepHeads>;

 public:
  HIPATTN_DEVICE explicit HeadSums(char* /*scratch*/) {}

  HIPATTN_DEVICE void clear_dots() { dots_ = {}; }

  template <class Keys, class Heads>
  HIPATTN_DEVICE void multiply(const Keys& keys, const Heads& heads) {
    Product::multiply(dots_, keys, heads);
  }

  HIPATTN_DEVICE void add_heads(const float* weights) { add_heads(dots_, weights); }

  template <class AnyDots>
  HIPATTN_DEVICE void add_heads(const AnyDots& dots, const float* weights) {
    HIPATTN_UNROLL
    for (int c = 0; c < AnyDots::kColumnSlots; ++c) {
      const float weight = weights[AnyDots::column(c)];
      HIPATTN_UNROLL
      for (int r = 0; r < AnyDots::kRowSlots; ++r) this->add(r, weight, dots.at[r][c]);
    }
  }

 private:
  Dots dots_;
};

}  // namespace hipattn::kernels
