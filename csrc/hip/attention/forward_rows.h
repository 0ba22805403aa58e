// What a wavefront keeps of its query rows through the forward's main loop, their softmax and output, and all
// that happens to them between the two products and in the epilogue.
#pragma once

#include "hip/attention/forward_output.h"
#include "hip/attention/forward_tiles.h"
#include "hip/attention/lazy_softmax.h"
#include "hip/attention/rounded_weights.h"
#include "hip/attention/score_mods.h"

namespace hipattn::kernels {

// `Variant` is a ForwardVariant, and `Queries` is the workgroup's QueryTile.
// `MayBeFp8` is about the cache. `Lazy` ones take LazySoftmax, for which the wavefront must have all of a
// tile's scores.
template <class Product, class Queries, class Scores, class Out, int Variant, bool MayBeFp8 = false,
          bool Lazy = false>
class ForwardRows {
  static constexpr DType kType = Product::kKind.dtype;
  static constexpr int kRows = Scores::kRows;
  static constexpr bool kGeneral = Variant == kGeneralForward;
  static constexpr bool kIsResident = Variant == kScoreModForward;
  static constexpr bool kRenormalizes = takes_masks(Variant) && kType != DType::f32;
  template <bool Interior>
  static constexpr bool kModifies = kIsResident || (kGeneral && !Interior);

 public:
  HIPATTN_DEVICE ForwardRows(const AttentionArgs& args, const Queries& queries, int first_row,
                             char* mask_lds = nullptr)
      : args_(args),
        queries_(queries),
        first_row_(first_row),
        softmax_(args),
        mods_(args, queries, first_row, 0, mask_lds) {
    if (Variant == kFp8PagedForward && queries.sequence().keys.length > 0)
      k_descale_ = descale_of(args.k_descale, queries.sequence().index, queries.key_head());
  }

  HIPATTN_DEVICE int first_row() const { return first_row_; }
  HIPATTN_DEVICE Out& out() { return out_; }
  HIPATTN_DEVICE const auto& softmax() const { return softmax_; }
  HIPATTN_DEVICE auto& mods() { return mods_; }
  HIPATTN_DEVICE void invalidate() { softmax_.invalidate(); }

  // A wavefront that sees none of a tile's keys only helps to load. In decode that is most wavefronts.
  template <bool Interior>
  HIPATTN_DEVICE bool sees_any(int first_key, int keys, TileFlags flags) const {
    if constexpr (Interior) return !splits_keys(Variant) || first_row_ < queries_.real_rows();
    return flags.has(kShowsWave) &&
           (kIsResident || queries_.visible_to_any(first_row_, kRows).meets(first_key, keys));
  }

  template <bool Interior, class Tile>
  HIPATTN_DEVICE void modify_scores([[maybe_unused]] Tile& scores, [[maybe_unused]] int first_key,
                                    [[maybe_unused]] TileFlags flags) {
    if constexpr (Variant == kFp8PagedForward) {
      scores.for_each([&](float& score, int, int) HIPATTN_LAMBDA { score = unpaired(score * k_descale_); });
    } else if constexpr (MayBeFp8 && !Interior) {
      descale(scores, reread(args_).k_descale);
    }
    if constexpr (kModifies<Interior>) {
      mods_.cap(scores, flags);
      mods_.bias(scores, first_key, flags);
    } else if constexpr (is_paged_variant(Variant) && !Interior) {
      if (HIPATTN_RARELY(reread(args_).has(kScalesFirst))) {
        mods_.cap(scores, flags);
        mods_.bias(scores, first_key, {kPlainTile | (reread(args_).rules & kAlibi)});
      }
    }
    if constexpr (!Interior || kIsResident) {
      if (kIsResident ? HIPATTN_RARELY(flags.has(kCutsWindow))
                      : !queries_.visible_to_all(first_row_, kRows).covers(first_key, Tile::kColumns))
        apply_window_mask(QueriesByKeys<Tile>(reread(args_), queries_, first_row_, first_key), scores);
    }
  }

  // Turns scores into the weights of the values, and rescales the output so far. `maxima` are the scores,
  // or any values with the same largest in each row.
  template <bool Interior, class Tile, class Maxima>
  HIPATTN_DEVICE void weigh(Tile& scores, [[maybe_unused]] const Maxima& maxima,
                            [[maybe_unused]] int first_key, TileFlags flags) {
    const bool tracks_rounding = kModifies<Interior> && kRenormalizes && flags.has(kFineBias);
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
    if constexpr (kModifies<Interior>) {
      if (flags.has(kDrops)) mods_.dropout().strike(scores, first_key);
    }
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

  // Leaves the softmax and the output as an epilogue takes them.
  HIPATTN_DEVICE void finish() {
    if constexpr (kRenormalizes) {
      if (reread(args_).has(kFineBias)) rounded_.renormalize(softmax_, out_);
    }
    if constexpr (Lazy) softmax_.finish(out_);
  }

  HIPATTN_DEVICE void store(const ForwardArgs& args, int first_value, const Split& split) {
    if (first_row_ >= queries_.written_rows()) return;
    finish();
    if constexpr (MayBeFp8) descale(out_, args.inputs.v_descale);
    if (splits_keys(Variant) && split.count.value > 1) {
      store_partial(args, queries_, first_row_, first_value, split, softmax_, out_);
    } else {
      store_finished<kType>(args, queries_, first_row_, first_value, softmax_, out_);
    }
  }

 private:
  template <class Sums>
  HIPATTN_DEVICE void descale(Sums& sums, const TableView<float>& descales) const {
    if (!HIPATTN_RARELY(descales.data != nullptr) || queries_.sequence().keys.length == 0) return;
    const float factor = descales.at(queries_.sequence().index, queries_.key_head());
    sums.for_each([&](float& sum, int, int) HIPATTN_LAMBDA { sum *= factor; });
  }

  const AttentionArgs& args_;
  const Queries& queries_;
  int first_row_;
  float k_descale_ = 1;  // only the variant for fp8 holds it
  Choose<Lazy, LazySoftmax<kType, Scores>, OnlineSoftmax<kType, Scores>> softmax_;
  RoundedWeights<Product, Scores> rounded_;
  // A MaskTile needs the matrix units' layout of scores.
  Choose<kIsResident && Product::kKind.is_matrix(), ResidentScoreMods<kType, Scores, Queries>,
         LeanScoreMods<Scores, Queries>>
      mods_;
  Out out_{};
};

}  // namespace hipattn::kernels
