// Attention's backward pass on Hopper. It divides the work as attention/backward.h does, and has its own
// loop. `Size` bounds the head sizes, and `Variant` is a BackwardSide, with or without kWithScoreMods.
//
// A persistent workgroup takes tile after tile of 128 owned rows. One warpgroup loads, and two compute, 64
// rows each.
//
//   LDS    the two owned tiles [rows, Size], `owned_stages` times
//          the first streamed tile [streamed, Size], with its RowTerms on the key side, `stages` times
//          the second streamed tile, `stages` times
//          each wave's rounded gradient [16, 64]
//          each wave's MaskTile, with kWithScoreMods
//          two barriers for each slot
#pragma once

#include "hip/arch/early_start.h"
#include "hip/attention/backward.h"
#include "hopper/attention/hidden_keys.h"
#include "hopper/attention/persistent.h"
#include "hopper/attention/producer.h"
#include "hopper/attention/staged_rows.h"

namespace hipattn::kernels {

template <DType Type, int Size, int Variant>
class HopperBackward {
  using Product = WarpgroupProduct<Type>;
  static constexpr bool kOwnsKeys = side_of(Variant) == kKeySide;
  static constexpr bool kModifies = has_score_mods(Variant);
  static constexpr HopperBackwardTiles kTiles = hopper_backward_tiles(Size, Variant);
  static constexpr int kStreamed = kTiles.streamed;
  using Scores = Accumulator<Product, 16, kStreamed>;
  using Sums = Accumulator<Product, 16, Size>;
  using Side = Choose<kOwnsKeys, KeySide<Scores, kHopperRows, kGroupThreads>, QuerySide<Scores, kHopperRows>>;
  using Owned = typename Side::Owned;
  using Walk = TileRange<kStreamed>;
  using Map = Choose<kModifies, TileMap<kStreamed, true>, NoTileMap<kStreamed>>;
  using Mods = Choose<kModifies, ResidentScoreMods<Type, Scores, Owned>, LeanScoreMods<Scores, Owned>>;
  static constexpr int kProducerRegisters = Size == 128 ? 40 : kOwnsKeys ? 88 : 72;
  using Loader = Producer<kProducerRegisters>;
  using OwnedTile = WgmmaTile<Type, kHopperRows, Size>;
  using StreamedTile = WgmmaTile<Type, kStreamed, Size>;
  using OwnedRing = Ring<2 * OwnedTile::kBytes, kTiles.owned_stages>;
  using FirstRing = Ring<StreamedTile::kBytes + kTiles.term_bytes, kTiles.stages>;
  using SecondRing = Ring<StreamedTile::kBytes, kTiles.stages>;
  static constexpr int kOutput = OwnedRing::kBytes + FirstRing::kBytes + SecondRing::kBytes;
  static constexpr int kMaskTiles = kOutput + kHopperRows / 16 * kStagedRowsBytes;
  static constexpr int kBarriers = kMaskTiles + kTiles.mask_bytes;
  static_assert(kBarriers + OwnedRing::kBarrierBytes + 2 * FirstRing::kBarrierBytes <= kTiles.lds_bytes());

 public:
  static constexpr int kThreads = kHopperThreads;
  static constexpr int kWorkgroupsPerCu = 1;
  static constexpr int kLdsBytes = kTiles.lds_bytes();

  static HIPATTN_DEVICE void run(const HopperBackwardArgs& args, unsigned workgroup, char* lds) {
    // Neither side reads what the other writes, so the query side fills the compute units that the key side
    // leaves.
    if constexpr (kOwnsKeys) let_next_kernel_start();
    HopperBackward body(args, lds);
    specialize_warps<kProducerRegisters>(
        [&]() HIPATTN_LAMBDA {
          Loader loader;
          body.for_each_tile(workgroup, [&](const Owned& owned, const Walk& walk) HIPATTN_LAMBDA {
            if (!walk.is_empty()) body.load(loader, owned, walk);
          });
          if (!kOwnsKeys && workgroup == block_count() - 1) await_previous_kernel();
        },
        [&](int wave) HIPATTN_LAMBDA {
          body.for_each_tile(workgroup, [&](const Owned& owned, const Walk& walk) HIPATTN_LAMBDA {
            GradientSums<Type, Scores, Sums, kOwnsKeys, false> sums;
            if (!walk.is_empty()) body.sum_gradients(owned, walk, 16 * wave, sums);
            if (16 * wave >= owned.written_rows()) return;
            const StagedRows<Type> staged(lds + kOutput + wave * kStagedRowsBytes);
            sums.for_each_result(args, owned, 16 * wave,
                                 [&](const Sums& result, const HeadsView& view, int columns) HIPATTN_LAMBDA {
                                   const int64_t own = owned.offset_in(view, 16 * wave + lane_index() % 16);
                                   staged.store(result, view.data, owned.written_rows() - 16 * wave, columns,
                                                view.access == Access::chunks, [&](int row) HIPATTN_LAMBDA {
                                                  return value_in_lane(own, row);
                                                });
                                 });
          });
        },
        body.owned_, body.first_, body.second_);
  }

 private:
  HIPATTN_DEVICE HopperBackward(const HopperBackwardArgs& args, char* lds)
      : args_(args),
        owned_(lds, lds + kBarriers),
        first_(FirstRing::after(owned_)),
        second_(SecondRing::after(first_)) {}

  HIPATTN_DEVICE int streamed_heads() const { return kOwnsKeys ? args_.inputs.group.value : 1; }

  template <class Work>
  HIPATTN_DEVICE void for_each_tile(unsigned workgroup, const Work& work) const {
    for_each_head_tile(
        args_.order, args_.key_heads, workgroup, [&](int sequence, int group, int rank) HIPATTN_LAMBDA {
          const Owned owned(args_.inputs, sequence, group,
                            args_.template tile_at<kOwnsKeys, kModifies>(sequence, group, rank));
          if (owned.written_rows() > 0)
            work(owned, Walk(owned.visible_to_any(0, kHopperRows), owned.visible_to_all(0, kHopperRows)));
        });
  }

  HIPATTN_DEVICE void load(Loader& loader, const Owned& owned, const Walk& walk) {
    const AttentionArgs& inputs = args_.inputs;
    const Tokens& tokens = Side::streamed_tokens(owned.sequence());
    const auto size_of = [&](int which)
                             HIPATTN_LAMBDA { return which == 1 ? inputs.value_size : inputs.head_size; };
    owned_.fill([&](char* slot) HIPATTN_LAMBDA {
      HIPATTN_NO_UNROLL
      for (int which = 0; which < 2; ++which) {
        const HeadsView& view = Side::owned_view(args_, which == 1);
        loader.template begin<Pace::one_tile>(OwnedTile(slot + which * OwnedTile::kBytes), owned_.filling(),
                                              args_.owned[which], view, place_of(inputs, owned),
                                              [&](const HeadsView& same) HIPATTN_LAMBDA {
                                                return owned.template source<Type>(same, 0, size_of(which));
                                              });
      }
    });
    Map map;
    HIPATTN_NO_UNROLL
    for (int member = 0; member < streamed_heads(); ++member) {
      const int head = owned.key_head() * streamed_heads() + member;
      const auto load_tiles = [&](int first) HIPATTN_LAMBDA {
        const auto begin = [&](char* slot, const Mbarrier& filled, int which) HIPATTN_LAMBDA {
          const HeadsView& view = Side::streamed_view(args_, which == 1);
          const int capacity = kOwnsKeys ? inputs.batch.query_capacity : inputs.batch.key_capacity;
          loader.template begin<Pace::stream>(
              StreamedTile(slot), filled, args_.streamed[which], view,
              {tokens, capacity, first, head, false, first + kStreamed <= tokens.length},
              [&](const HeadsView& same) HIPATTN_LAMBDA {
                return TokenRows<Type>(inputs.batch, same, tokens, head, 0, size_of(which)).source(first);
              });
        };
        second_.fill([&](char* slot) HIPATTN_LAMBDA { begin(slot, second_.filling(), 1); });
        first_.fill([&](char* slot) HIPATTN_LAMBDA {
          begin(slot, first_.filling(), 0);
          if (!kOwnsKeys || thread_index() >= kStreamed) return;
          const int query = first + thread_index();
          copy_async<sizeof(RowTerms)>(
              reinterpret_cast<RowTerms*>(slot + StreamedTile::kBytes) + thread_index(),
              args_.row_terms + inputs.row_index(tokens.batch, tokens.first + query, head),
              query < tokens.length);
        });
      };
      map.for_each_run(inputs, owned, {0, 0}, head, walk,
                       [&](const Walk& run) HIPATTN_LAMBDA { run.for_each_tile_as_edge(load_tiles); });
    }
  }

  template <class Gradients>
  HIPATTN_DEVICE void sum_gradients(const Owned& owned, const Walk& walk, int first_row, Gradients& sums) {
    char* const operands = owned_.await();
    const auto first_owned = OwnedTile(operands).rows_from(first_row);
    const auto second_owned = OwnedTile(operands + OwnedTile::kBytes).rows_from(first_row);
    const float unit = (kModifies ? args_.inputs.logit_unit() : args_.inputs.scale) * kLog2OfE;
    // The flags choose among copies of the step, and a group's waves must all run the same wgmma instruction.
    const Range group_rows{first_row & -64, (first_row & -64) + 64};
    Map map;
    HIPATTN_NO_UNROLL
    for (int member = 0; member < streamed_heads(); ++member) {
      const int head = owned.key_head() * streamed_heads() + member;
      Side side(args_, owned, first_row, head, nullptr);
      Mods mods(args_.inputs, owned, first_row, head, owned_.slots() + kMaskTiles);
      const auto step = [&](auto form, int first, bool is_last) HIPATTN_LAMBDA {
        using Form = decltype(form);
        char* const slot = first_.await();
        const StreamedTile first_tile(slot);
        const StreamedTile second_tile(second_.await());
        if constexpr (kOwnsKeys) side.read_terms_from(slot + StreamedTile::kBytes);
        fence_async_proxy();
        Scores scores;
        Scores grads;
        Product::template start<false>(scores, first_owned, first_tile.rows_from());
        Product::template start<false>(grads, second_owned, second_tile.rows_from());

        const StepFlags tiles = map.template of_step<Form>(first, is_last);
        [[maybe_unused]] const TileFlags flags = tiles.own;
        if constexpr (kModifies && Form::kModifies) {
          Product::template wait<0>(scores, grads);
          if constexpr (!kOwnsKeys) second_.release();
          const StepTile tile{first, flags, flags.has(kCutsWindow), flags.has(kCutsWindow | kHides)};
          differentiate_scores<Product, false>(args_.inputs, side, mods, tile, unit, scores, grads);
          mods.fetch(first + kStreamed, tiles.next);
          if constexpr (!kOwnsKeys) clear_hidden_keys_in_group(args_.inputs, owned, first_tile, first, flags);
        } else {
          Product::template wait<1>(scores);
          if constexpr (kModifies) mods.cap(scores, flags);
          differentiate(side, first, kModifies ? flags.has(kCutsWindow) : !Form::kValue, unit, scores, grads);
        }
        sums.first_scales.apply(grads, sums.first);
        const auto weights = Product::as_operand(scores, nullptr);
        Product::template start<true>(sums.first, Product::as_operand(grads, nullptr),
                                      first_tile.columns_from());
        if constexpr (kOwnsKeys) {
          Product::template start<true>(sums.second, weights, second_tile.columns_from());
          Product::template wait<0>(sums.first, sums.second);
          second_.release();
        } else {
          Product::template wait<0>(sums.first);
        }
        first_.release();
      };
      map.for_each_run(args_.inputs, owned, group_rows, head, walk, [&](const Walk& run) HIPATTN_LAMBDA {
        mods.fetch(run.first(), map.at(run.first()));
        if constexpr (kModifies) {
          map.for_each_tile(run, Side::streamed_tokens(owned.sequence()).length, step,
                            [&](int first, TileFlags flags) HIPATTN_LAMBDA { mods.fetch(first, flags); });
        } else {
          for_each_plain_or_edge(run, step);
        }
      });
    }
    owned_.release();
  }

  // While the product of dP is in flight.
  HIPATTN_DEVICE void differentiate(const Side& side, int first, bool is_edge, float unit, Scores& scores,
                                    Scores& grads) {
    if (is_edge) apply_window_mask(side.place(first), scores);
    scores.for_each([&](float& score, int r, int c)
                        HIPATTN_LAMBDA { score = scaled_probability<Type>(score, side.terms(r, c), unit); });
    second_.finish_before_waiting(scores);

    Product::template wait<0>(grads);
    if constexpr (!kOwnsKeys) second_.release();
    grads.for_each([&](float& grad, int r, int c)
                       HIPATTN_LAMBDA { grad = (grad - side.terms(r, c).delta) * scores.at[r][c]; });
    // At a hidden key, dP may be NaN. The query side reads no such key.
    if (kOwnsKeys && is_edge)
      grads.for_each([&](float& grad, int r, int c)
                         HIPATTN_LAMBDA { grad = scores.at[r][c] == 0 ? 0 : grad; });
    settle_leaders<Type>(side, scores, grads, false);
  }

  const HopperBackwardArgs& args_;
  OwnedRing owned_;
  FirstRing first_;
  SecondRing second_;
};

template <DType Type, KernelPath Path, int Size, int Variant>
struct HopperAttentionBackward
    : Choose<kHasWgmma, HopperBackward<Type, Size, Variant>, AttentionBackward<Type, Path, 32, Variant>> {
  using Args = HopperBackwardArgs;
};

}  // namespace hipattn::kernels
