// What a wavefront keeps of its query rows through the forward's main loop, their softmax and output, and all
// that happens to them between the two products and in the epilogue.
#pragma once

#include "hip/attention/dropout.h"
#include "hip/attention/forward_output.h"
#include "hip/attention/lazy_softmax.h"
#include "hip/attention/masking.h"
#include "hip/attention/rounded_weights.h"

namespace hipattn::kernels {

// Only `General` rows have masks, biases, dropout and split keys. `Queries` is the workgroup's QueryTile.
// `Lazy` ones take LazySoftmax, for which the wavefront must have all of a tile's scores.
template <class Product, class Queries, class Scores, class Out, bool General, bool Lazy = false>
class ForwardRows {
  static constexpr DType kType = Product::kKind.dtype;
  static constexpr int kRows = Scores::kRows;
  static constexpr bool kRenormalizes = General && kType != DType::f32;

 public:
  HIPATTN_DEVICE ForwardRows(const AttentionArgs& args, const Queries& queries, int first_row)
      : args_(args), queries_(queries), first_row_(first_row), softmax_(args) {}

  HIPATTN_DEVICE int first_row() const { return first_row_; }
  HIPATTN_DEVICE Out& out() { return out_; }
  HIPATTN_DEVICE void invalidate() { softmax_.invalidate(); }

  // A wavefront that sees none of a tile's keys only helps to load. In decode that is most wavefronts.
  template <bool Interior>
  HIPATTN_DEVICE bool sees_any(int first_key, int keys) const {
    if constexpr (Interior) return !General || first_row_ < queries_.real_rows();
    return queries_.visible_to_any(first_row_, kRows).meets(first_key, keys);
  }

  // For a tile that is not interior.
  template <class Tile>
  HIPATTN_DEVICE void modify_scores(Tile& scores, int first_key) const {
    const AttentionArgs& args = reread(args_);
    const QueriesByKeys<Tile> place(args, queries_, first_row_, first_key);
    if constexpr (General) {
      scale_and_cap(args, scores);
      add_biases(args, queries_.sequence(), place, scores);
    }
    if (!queries_.visible_to_all(first_row_, kRows).covers(first_key, Tile::kColumns))
      apply_window_mask(place, scores);
  }

  // Turns scores into the weights of the values, and rescales the output so far. `maxima` are the scores,
  // or any values with the same largest in each row.
  template <bool Interior, class Tile, class Maxima>
  HIPATTN_DEVICE void weigh(Tile& scores, [[maybe_unused]] const Maxima& maxima,
                            [[maybe_unused]] int first_key, [[maybe_unused]] char* keep_bits) {
    const bool tracks_rounding = !Interior && kRenormalizes && args_.has_fine_bias;
    if constexpr (Lazy) {
      if (HIPATTN_RARELY(!softmax_.admits(scores))) {
        const auto factors = softmax_.raise(scores);
        factors.apply_to(out_);
        if (tracks_rounding) rounded_.rescale(factors);
      }
      softmax_.weigh(scores);
    } else {
      const auto factors = softmax_.raise_maxima(maxima);
      factors.apply_to(out_);
      softmax_.weigh(scores, factors);
      if (tracks_rounding) rounded_.rescale(factors);
    }
    if constexpr (kRenormalizes) {
      if (tracks_rounding) rounded_.add(scores);
    }
    if constexpr (!Interior && General) drop_out(scores, first_key, keep_bits);
  }

  // Calls `visit(sum, row slot)` with each of the lane's sums over keys, for wavefronts that divide the keys.
  template <class Visit>
  HIPATTN_DEVICE void for_each_sum(const Visit& visit) {
    HIPATTN_UNROLL
    for (int r = 0; r < Scores::kRowSlots; ++r) {
      visit(softmax_.lane_sum(r), r);
      if constexpr (kRenormalizes) visit(rounded_.lane_excess(r), r);
    }
  }

  HIPATTN_DEVICE void store(const ForwardArgs& args, int first_value, int split) {
    if (first_row_ >= queries_.written_rows()) return;
    if constexpr (kRenormalizes) {
      if (args.inputs.has_fine_bias) rounded_.renormalize(softmax_, out_);
    }
    if constexpr (Lazy) softmax_.finish(out_);
    if (General && args.kv_splits.value > 1) {
      store_partial(args, queries_, first_row_, first_value, split, softmax_, out_);
    } else {
      store_finished<kType>(args, queries_, first_row_, first_value, softmax_, out_);
    }
  }

 private:
  HIPATTN_DEVICE void drop_out(Scores& weights, int first_key, char* lds) const {
    if (args_.dropout.seed.data == nullptr) return;
    const KeepBits<kRows, Scores::kColumns> bits(
        reread(args_), lds, queries_.sequence().index, first_key,
        [&](int row) HIPATTN_LAMBDA { return queries_.at(first_row_ + row); });
    weights.for_each([&](float& weight, int r, int c) HIPATTN_LAMBDA {
      weight = bits.keeps(Scores::row(r), Scores::column(c)) ? weight : 0;
    });
  }

  const AttentionArgs& args_;
  const Queries& queries_;
  int first_row_;
  Choose<Lazy, LazySoftmax<kType, Scores>, OnlineSoftmax<kType, Scores>> softmax_;
  RoundedWeights<Product, Scores> rounded_;
  Out out_{};
};

}  // namespace hipattn::kernels
