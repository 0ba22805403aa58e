// Recomputes a tile's probabilities, and the gradients of its scores, from the tiles that it keeps in LDS.
// See backward_sides.h for "first" and "second". `Layout::kTiles` is a BackwardTiles.
#pragma once

#include "hip/attention/backward_sides.h"
#include "hip/attention/hidden_keys.h"
#include "hip/attention/score_mods.h"
#include "hip/attention/softmax.h"
#include "hip/tile/resident_operand.h"

namespace hipattn::kernels {

// `unit` is the logit unit times log2(e).
template <DType Type>
HIPATTN_DEVICE float scaled_probability(float score, const RowTerms& terms, float unit) {
  return fast_exp2(fused_multiply_add(score - terms.max, unit, kLog2WeightScale<Type> - terms.log2_sum));
}

template <DType Type>
HIPATTN_DEVICE bool leads(const RowTerms& terms, float scaled) {
  return terms.is_saturated() && scaled * kInverseWeightScale<Type> > 0.5F;
}

// Gives the leader of each saturated row its gradient (see RowTerms). A softcap scales dLSE by a slope that
// is not kept, and leaves no huge logits, so there the computed gradient stays.
template <DType Type, class Side, class Scores>
HIPATTN_DEVICE void settle_leaders(const Side& side, const Scores& probabilities, Scores& grads,
                                   bool is_capped) {
  if (!HIPATTN_RARELY(side.has_saturated_row())) return;
  grads.for_each([&](float& grad, int r, int c) HIPATTN_LAMBDA {
    const RowTerms terms = side.terms(r, c);
    const float probability = probabilities.at[r][c];
    const bool is_settled = leads<Type>(terms, probability) && (!is_capped || terms.log2_sum == 0);
    grad = is_settled ? terms.leader_gradient() * probability : grad;
  });
}

HIPATTN_DEVICE float softcap_slope(float capped, float inverse_cap) {
  const float tangent = capped * inverse_cap;
  return fused_multiply_add(-tangent, tangent, 1);
}

template <class Scores>
HIPATTN_DEVICE void pass_through_cap(Scores& grads, const Scores& capped, float softcap) {
  const float inverse = fast_reciprocal(softcap);
  grads.for_each([&](float& grad, int r, int c)
                     HIPATTN_LAMBDA { grad *= softcap_slope(capped.at[r][c], inverse); });
}

// Before a NaN from a float32 bias becomes an operand.
template <DType Type, class Scores>
HIPATTN_DEVICE void make_nans_packable(Scores& scores) {
  if constexpr (Type == DType::bf16)
    scores.for_each([](float& score, int, int) HIPATTN_LAMBDA { score = with_packable_nan(score); });
}

// The columns from `first`, for one wavefront.
struct StepTile {
  int first;
  TileFlags flags;
  bool is_edge;       // of the window
  bool hides = true;  // any score
};

// Turns `scores` into the probabilities that dropout kept, and `grads` from dP into the gradients of the
// scaled scores, or of the logits after any softcap if `through_cap` is false. Both carry kLog2WeightScale.
template <class Product, bool Interior, class Side, class Mods, class Scores>
HIPATTN_DEVICE void differentiate_scores(const AttentionArgs& inputs, const Side& side,
                                         [[maybe_unused]] Mods& mods, [[maybe_unused]] const StepTile& tile,
                                         float unit, Scores& scores, Scores& grads, bool through_cap = true) {
  constexpr DType kType = Product::kKind.dtype;
  constexpr bool kScalesGradOut = scales_grad_out(Product::kKind);
  const bool drops = !Interior && tile.flags.has(kDrops);
  KeptBits<Scores> kept;
  if (drops) {
    const float keep_scale = inputs.dropout.keep_scale;
    mods.dropout().draw(tile.first, [&](bool is_kept, int r, int c) HIPATTN_LAMBDA {
      if constexpr (Side::Owned::kOwnsKeys) kept.note(is_kept, r, c);
      grads.at[r][c] = is_kept ? grads.at[r][c] * keep_scale : 0;
    });
  }
  grads.for_each([&](float& grad, int r, int c) HIPATTN_LAMBDA {
    const RowTerms terms = side.terms(r, c);
    grad = kScalesGradOut ? fused_multiply_add(grad, terms.unscale, -terms.delta) : grad - terms.delta;
  });
  if constexpr (!Interior) {
    mods.cap(scores, tile.flags);
    if (through_cap && tile.flags.has(kSoftcap)) pass_through_cap(grads, scores, reread(inputs).softcap);
    mods.bias(scores, tile.first, tile.flags);
    if (tile.flags.has(kFineBias)) make_nans_packable<kType>(scores);
  }
  if (!Interior && tile.is_edge) apply_window_mask(side.place(tile.first), scores);

  scores.for_each([&](float& score, int r, int c) HIPATTN_LAMBDA {
    score = scaled_probability<kType>(score, side.terms(r, c), unit);
    grads.at[r][c] *= score;
  });
  // At a hidden key, dP may be NaN.
  if (!Interior && tile.hides)
    grads.for_each([&](float& grad, int r, int c) HIPATTN_LAMBDA { grad = scores.at[r][c] == 0 ? 0 : grad; });
  settle_leaders<kType>(side, scores, grads, !Interior && through_cap && tile.flags.has(kSoftcap));
  if constexpr (kScalesGradOut)
    scores.for_each([&](float& p, int r, int c) HIPATTN_LAMBDA { p *= side.terms(r, c).unscale; });
  // Only dV takes the probabilities.
  if (Side::Owned::kOwnsKeys && drops) kept.strike(scores);
}

template <class Product, class Layout>
struct ScoreGradients {
  static constexpr BackwardTiles kTiles = Layout::kTiles;
  static constexpr DType kType = Product::kKind.dtype;
  static constexpr int kThreads = kTiles.threads();
  static constexpr int kWaveRows = kTiles.wave_rows;
  static constexpr int kStreamed = kTiles.streamed;
  static constexpr int kWidth = kTiles.width;
  static constexpr bool kOwnsKeys = kTiles.side == kKeySide;
  static constexpr bool kScalesGradOut = scales_grad_out(Product::kKind);
  static constexpr int kSecondOwned = kTiles.second_owned();
  static constexpr int kFirstStreamed = kTiles.first_streamed();
  static constexpr int kSecondStreamed = kTiles.second_streamed();
  static constexpr int kRowTerms = kTiles.row_terms();
  static_assert(kTiles.lds_bytes() <= lds_limit(kFamily));

  using Scores = Accumulator<Product, kWaveRows, kStreamed>;
  using Side = Choose<kOwnsKeys, KeySide<Scores, kTiles.rows(), kThreads>, QuerySide<Scores, kTiles.rows()>>;
  using Owned = typename Side::Owned;
  using OwnedOperand = Choose<kTiles.owned_in_lds, ResidentInLds<Product, kTiles.waves, kWaveRows, kWidth>,
                              ResidentInRegisters<Product, kTiles.waves, kWaveRows, kWidth>>;
  using FirstTile = LdsTile<Product, kStreamed, kWidth, Sum::over_either>;
  using SecondTile = LdsTile<Product, kStreamed, kWidth, kTiles.second_sum()>;

  // What a workgroup keeps while it streams all the heads.
  struct Operands {
    OwnedOperand first, second;

    HIPATTN_DEVICE explicit Operands(char* lds) : first(lds), second(lds + kSecondOwned) {}

    // Needs a barrier after it. `WholeChunks` promises those, which drops the code for other layouts.
    template <bool WholeChunks = false>
    HIPATTN_DEVICE void load(const BackwardArgs& args, const Owned& owned, int column) {
      const auto source = [&](bool is_second, int columns) HIPATTN_LAMBDA {
        auto rows = owned.template source<kType>(Side::owned_view(args, is_second), column, columns);
        if constexpr (WholeChunks) {
          rows.access = Access::chunks;
          rows.columns &= -kChunkLength<kType>;
        }
        return rows;
      };
      first.begin(source(false, args.inputs.head_size));
      second.begin(source(true, args.inputs.value_size));
      first.finish();
      second.finish();
    }
  };

  const BackwardArgs& args;
  const Owned& owned;
  char* lds;
  HotArgument<AttentionArgs> hot;  // args.inputs
  int first_row, head;
  Side side;
  TokenRows<kType> first_rows, second_rows;
  FirstTile first_tile;
  SecondTile second_tile;

  HIPATTN_DEVICE ScoreGradients(const BackwardArgs& all, const Owned& rows, int streamed_head,
                                char* workgroup_lds)
      : args(all),
        owned(rows),
        lds(workgroup_lds),
        hot(args.inputs),
        first_row(wave_index() * kWaveRows),
        head(streamed_head),
        side(args, owned, first_row, streamed_head, lds + kRowTerms),
        first_rows(args.inputs.batch, Side::streamed_view(args, false),
                   Side::streamed_tokens(owned.sequence()), streamed_head, 0, args.inputs.head_size),
        second_rows(args.inputs.batch, Side::streamed_view(args, true),
                    Side::streamed_tokens(owned.sequence()), streamed_head, 0, args.inputs.value_size),
        first_tile(lds + kFirstStreamed),
        second_tile(lds + kSecondStreamed) {}

  HIPATTN_DEVICE bool wave_sees(int first, TileFlags flags = {}) const {
    return flags.has(kShowsWave) && owned.visible_to_any(first_row, kWaveRows).meets(first, kStreamed);
  }

  // Before dS K. Needs a barrier between it and the writing of the first streamed tile.
  HIPATTN_DEVICE void clear_hidden([[maybe_unused]] int first, [[maybe_unused]] TileFlags flags) const {
    if constexpr (!kOwnsKeys) {
      const AttentionArgs& inputs = reread(args.inputs);
      if (may_hold_hidden_keys(inputs, owned, first, flags))
        clear_hidden_keys<kThreads>(inputs, owned, first_tile, first);
    }
  }

  // For heads wider than the tiles. The slices go in the forward's order, so the scores have the same bits.
  // It leaves the streamed tiles holding the columns from `kept_column`, or any if that is negative.
  HIPATTN_DEVICE void multiply_in_slices(Operands& operands, int first, int kept_column, Scores& scores,
                                         Scores& grads) {
    const int widest = max_of(1, max_of(args.inputs.head_size, args.inputs.value_size));
    const bool reloads = kept_column >= 0 && kept_column + kWidth < widest;
    HIPATTN_NO_UNROLL
    for (int next = 0; next < widest + (reloads ? kWidth : 0); next += kWidth) {
      const bool multiplies = next < widest;
      const int column = multiplies ? next : kept_column;
      TileLoader<FirstTile, kThreads> first_loader;
      TileLoader<SecondTile, kThreads> second_loader;
      workgroup_sync();
      side.begin_terms(first);
      first_loader.begin(first_tile, first_rows.source(first, column));
      second_loader.begin(second_tile, second_rows.source(first, column));
      side.finish_terms();
      first_loader.finish(first_tile);
      second_loader.finish(second_tile);
      if (multiplies) operands.load(args, owned, column);
      workgroup_sync();
      if (!multiplies || !wave_sees(first)) continue;
      if (column < args.inputs.head_size)
        Product::multiply(scores, operands.first.operand(), first_tile.rows_from());
      if (column < args.inputs.value_size)
        Product::multiply(grads, operands.second.operand(), second_tile.rows_from());
    }
  }

  // See differentiate_scores.
  template <bool Interior>
  HIPATTN_DEVICE void differentiate(Scores& scores, Scores& grads, int first, TileFlags flags,
                                    bool through_cap = true) const {
    LeanScoreMods<Scores, Owned> mods(args.inputs, owned, first_row, head);
    const bool is_edge = !Interior && !owned.visible_to_all(first_row, kWaveRows).covers(first, kStreamed);
    differentiate_scores<Product, Interior>(args.inputs, side, mods, {first, flags, is_edge},
                                            hot.logit_unit() * kLog2OfE, scores, grads, through_cap);
  }
};

}  // namespace hipattn::kernels
