// Attention's backward pass on Hopper, without masks, biases or dropout. It divides the work as
// attention/backward.h does, and has its own loop. `Size` bounds the head sizes, and `Variant` is a
// BackwardSide.
//
// A block stays on its multiprocessor and takes tile after tile of 128 owned rows. One group of waves loads,
// and two compute, 64 rows each.
//
//   LDS    the two owned tiles [rows, Size]
//          the first streamed tile [streamed, Size], with its RowTerms on the key side, `stages` times
//          the second streamed tile, `stages` times
//          two barriers for each of those
#pragma once

#include "hip/attention/backward.h"
#include "hip/hopper/attention_work.h"
#include "hip/hopper/tiles.h"

namespace hipattn::kernels {

template <DType Type, int Size, int Variant>
class HopperBackward {
  using Product = GroupProduct<Type>;
  static constexpr bool kOwnsKeys = Variant == kKeySide;
  static constexpr HopperBackwardTiles kTiles = hopper_backward_tiles(Size, kOwnsKeys);
  static constexpr int kStreamed = kTiles.streamed;
  using Scores = Accumulator<Product, 16, kStreamed>;
  using Sums = Accumulator<Product, 16, Size>;
  using Side = Choose<kOwnsKeys, KeySide<Scores, kHopperRows, kGroupThreads>, QuerySide<Scores, kHopperRows>>;
  using Owned = typename Side::Owned;
  using Walk = TileWalk<kStreamed>;
  using OwnedTile = SwizzledTile<Type, kHopperRows, Size>;
  using StreamedTile = SwizzledTile<Type, kStreamed, Size>;
  using OwnedRing = Ring<2 * OwnedTile::kBytes, kTiles.owned_stages>;
  using FirstRing = Ring<StreamedTile::kBytes + kTiles.term_bytes, kTiles.stages>;
  using SecondRing = Ring<StreamedTile::kBytes, kTiles.stages>;
  static constexpr int kBarriers = OwnedRing::kBytes + FirstRing::kBytes + SecondRing::kBytes;
  static_assert(kBarriers + OwnedRing::kBarrierBytes + 2 * FirstRing::kBarrierBytes <= kTiles.lds_bytes());

 public:
  using Args = BackwardArgs;
  static constexpr int kThreads = kHopperThreads;
  static constexpr int kBlocksPerUnit = 1;
  static constexpr int kLdsBytes = kTiles.lds_bytes();

  static HIPATTN_DEVICE void run(const Args& args, unsigned block, char* lds) {
    HopperBackward body(args, lds);
    take_roles<Size == 64 ? 56 : 40>(
        [&]() HIPATTN_LAMBDA {
          body.for_each_tile(block, [&](const Owned& owned, const Walk& walk) HIPATTN_LAMBDA {
            if (!walk.is_empty()) body.load(owned, walk);
          });
        },
        [&](int wave) HIPATTN_LAMBDA {
          body.for_each_tile(block, [&](const Owned& owned, const Walk& walk) HIPATTN_LAMBDA {
            GradientSums<Type, Scores, Sums, kOwnsKeys, false> sums;
            if (!walk.is_empty()) body.sum_gradients(owned, walk, 16 * wave, sums);
            sums.store(args, owned, 16 * wave, 0);
          });
        },
        body.owned_, body.first_, body.second_);
  }

 private:
  HIPATTN_DEVICE HopperBackward(const Args& args, char* lds)
      : args_(args),
        owned_(lds, lds + kBarriers),
        first_(FirstRing::after(owned_)),
        second_(SecondRing::after(first_)) {}

  HIPATTN_DEVICE int streamed_heads() const { return kOwnsKeys ? args_.inputs.group.value : 1; }

  template <class Work>
  HIPATTN_DEVICE void for_each_tile(unsigned block, const Work& work) const {
    for_each_head_tile(
        args_.order, args_.key_heads, block, [&](int sequence, int key_head, int tile) HIPATTN_LAMBDA {
          const Owned owned(args_.inputs, sequence, key_head,
                            kOwnsKeys ? tile : args_.order.tiles.value - 1 - tile);
          if (owned.written_rows() > 0)
            work(owned, Walk(owned.reach_of_any(0, kHopperRows), owned.reach_of_all(0, kHopperRows)));
        });
  }

  HIPATTN_DEVICE void load(const Owned& owned, const Walk& walk) {
    const AttentionArgs& inputs = args_.inputs;
    const Tokens& tokens = Side::streamed_tokens(owned.sequence());
    owned_.fill([&](char* slot) HIPATTN_LAMBDA {
      HIPATTN_NO_UNROLL
      for (int which = 0; which < 2; ++which) {
        TileLoader<OwnedTile, kGroupThreads>().begin(
            OwnedTile(slot + which * OwnedTile::kBytes),
            owned.template source<Type>(Side::owned_view(args_, which == 1), 0,
                                        which == 1 ? inputs.value_size : inputs.head_size));
      }
    });
    HIPATTN_NO_UNROLL
    for (int member = 0; member < streamed_heads(); ++member) {
      const int head = owned.key_head() * streamed_heads() + member;
      const TokenRows<Type> firsts(inputs.batch, Side::streamed_view(args_, false), tokens, head, 0,
                                   inputs.head_size);
      const TokenRows<Type> seconds(inputs.batch, Side::streamed_view(args_, true), tokens, head, 0,
                                    inputs.value_size);
      walk.for_each_tile_as_edge([&](int first) HIPATTN_LAMBDA {
        const bool is_whole = args_.has_interior_tiles && first + kStreamed <= tokens.length;
        second_.fill([&](char* slot)
                         HIPATTN_LAMBDA { begin_tokens(seconds, StreamedTile(slot), first, is_whole); });
        first_.fill([&](char* slot) HIPATTN_LAMBDA {
          begin_tokens(firsts, StreamedTile(slot), first, is_whole);
          if (!kOwnsKeys || thread_index() >= kStreamed) return;
          const int query = first + thread_index();
          copy_async<sizeof(RowTerms)>(
              reinterpret_cast<RowTerms*>(slot + StreamedTile::kBytes) + thread_index(),
              args_.row_terms + inputs.row_index(tokens.batch, tokens.first + query, head),
              query < tokens.length);
        });
      });
    }
  }

  template <class Gradients>
  HIPATTN_DEVICE void sum_gradients(const Owned& owned, const Walk& walk, int first_row, Gradients& sums) {
    char* const operands = owned_.await();
    const auto first_owned = OwnedTile(operands).rows_from(first_row);
    const auto second_owned = OwnedTile(operands + OwnedTile::kBytes).rows_from(first_row);
    const float unit = args_.inputs.scale * kLog2OfE;
    HIPATTN_NO_UNROLL
    for (int member = 0; member < streamed_heads(); ++member) {
      Side side(args_, owned, first_row, owned.key_head() * streamed_heads() + member, nullptr);
      walk.for_each_tile([&](auto interior, int first, bool /*is_last*/) HIPATTN_LAMBDA {
        char* const slot = first_.await();
        const StreamedTile first_tile(slot);
        const StreamedTile second_tile(second_.await());
        if constexpr (kOwnsKeys) side.read_terms_from(slot + StreamedTile::kBytes);
        acquire_for_wgmma();
        Scores scores;
        Scores grads;
        Product::template start<false>(scores, first_owned, first_tile.rows_from());
        Product::template start<false>(grads, second_owned, second_tile.rows_from());

        Product::template wait<1>(scores);
        if constexpr (!decltype(interior)::kValue) hide_unseen(side.place(first), scores);
        scores.for_each([&](float& score, int r, int c) HIPATTN_LAMBDA {
          score = boosted_probability<Type>(score, side.terms(r, c), unit);
        });
        second_.finish_before_waiting(scores);

        Product::template wait<0>(grads);
        if constexpr (!kOwnsKeys) second_.release();
        grads.for_each([&](float& grad, int r, int c) HIPATTN_LAMBDA {
          const RowTerms terms = side.terms(r, c);
          grad = fused_multiply_add(grad, terms.unlift, -terms.delta) * scores.at[r][c];
        });
        sums.first_lifts.apply(grads, sums.first);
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
      });
    }
    owned_.release();
  }

  const Args& args_;
  OwnedRing owned_;
  FirstRing first_;
  SecondRing second_;
};

// Other NVIDIA targets of the same build get the ordinary kernel, which their plans don't name.
template <DType Type, KernelPath Path, int Size, int Variant>
struct HopperAttentionBackward
    : Choose<kHasWgmma, HopperBackward<Type, Size, Variant>, AttentionBackward<Type, Path, 32, Variant>> {};

}  // namespace hipattn::kernels
