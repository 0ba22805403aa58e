// The softmax of a tile of keys that some of a wave's rows don't see whole. It goes in parts, hides keys only
// in the parts that need it, and spends nothing on those past the last key that the rows see.
#pragma once

#include "hip/attention/sequence.h"
#include "hip/tile/accumulator.h"

namespace hipattn::kernels {

template <class Product, class Scores, class Metadata>
class EdgeSoftmax {
  static constexpr int kPartKeys = 32;
  using Part = Accumulator<Product, 16, kPartKeys>;

 public:
  HIPATTN_DEVICE EdgeSoftmax(const Metadata& metadata, int first_row)
      : metadata_(metadata),
        first_row_(first_row),
        seen_by_all_{metadata.keys[first_row + 15].begin, has_rows() ? metadata.keys[first_row].end : 0} {}

  HIPATTN_DEVICE bool applies_to(int first_key) const {
    return !seen_by_all_.covers(first_key, Scores::kColumns);
  }

  template <class Softmax>
  HIPATTN_DEVICE auto raise_maxima(Softmax& softmax, Scores& scores, int first_key) const {
    const int keys = keys_seen_from(first_key);
    Accumulator<Product, 16, 16> largest;
    largest.for_each([](float& score, int, int) HIPATTN_LAMBDA { score = -kInfinity; });
    HIPATTN_UNROLL
    for (int key = 0; key < Scores::kColumns; key += kPartKeys) {
      if (key >= keys) continue;
      if (!seen_by_all_.covers(first_key + key, kPartKeys)) apply_window_mask(scores, first_key, key);
      part_of(scores, key).for_each([&](float score, int r, int c) HIPATTN_LAMBDA {
        largest.at[r][c % 2] = larger(largest.at[r][c % 2], score);
      });
    }
    const auto factors = softmax.raise_maxima(largest);
    softmax.shrink_sums(factors);
    return factors;
  }

  template <class Softmax, class Weights>
  HIPATTN_DEVICE void weigh(Softmax& softmax, const Scores& scores, int first_key, Weights& weights) const {
    const int keys = keys_seen_from(first_key);
    HIPATTN_UNROLL
    for (int key = 0; key < Scores::kColumns; key += kPartKeys) {
      typename Product::template Registers<16, kPartKeys> rounded{};
      if (key < keys) {
        Part part = part_of(scores, key);
        softmax.weigh(part, {{1, 1}, false});
        rounded = Product::as_operand(part, nullptr);
      }
      HIPATTN_UNROLL
      for (int span = 0; span < kPartKeys / 16; ++span)
        weights.fragment[0][key / 16 + span] = rounded.fragment[0][span];
    }
  }

 private:
  HIPATTN_DEVICE bool has_rows() const { return first_row_ < metadata_.real_rows; }
  HIPATTN_DEVICE int keys_seen_from(int first_key) const {
    return has_rows() ? metadata_.keys[first_row_ + 15].end - first_key : 0;
  }

  static HIPATTN_DEVICE Part part_of(const Scores& scores, int key) {
    Part part;
    part.for_each([&](float& score, int r, int c)
                      HIPATTN_LAMBDA { score = scores.at[r][key / Product::kLanesPerRow + c]; });
    return part;
  }

  HIPATTN_DEVICE void apply_window_mask(Scores& scores, int first_key, int key) const {
    const int own_first = first_key + key + Part::column(0);
    HIPATTN_UNROLL
    for (int r = 0; r < Part::kRowSlots; ++r) {
      const Range seen = metadata_.keys[first_row_ + Part::row(r)];
      const int begin = recomputed(seen.begin - own_first);
      const int end = recomputed(seen.end - own_first);
      HIPATTN_UNROLL
      for (int c = 0; c < Part::kColumnSlots; ++c) {
        float& score = scores.at[r][key / Product::kLanesPerRow + c];
        score = Range{begin, end}.contains(Part::past_first_column(c)) ? score : -kInfinity;
      }
    }
  }

  const Metadata& metadata_;
  int first_row_;
  Range seen_by_all_;
};

}  // namespace hipattn::kernels
