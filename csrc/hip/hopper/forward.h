// Attention's forward pass on Hopper, for what attention/forward.h's plain variant takes. It shares that
// kernel's masks, softmax and stores, and has its own loop. `Size` bounds the head sizes.
//
// A block stays on its multiprocessor and takes tile after tile of 128 query rows. One group of waves loads.
// Two compute, 64 rows each: Q K^T of one key tile is issued with P V of the one before, which then runs
// during the softmax.
//
//   LDS    Q [rows, Size], twice where it fits
//          K [keys, Size] and V [keys, Size], `stages` times each
//          two barriers for each of those
#pragma once

#include "hip/attention/forward.h"
#include "hip/hopper/attention_work.h"
#include "hip/hopper/tiles.h"

namespace hipattn::kernels {

template <DType Type, int Size>
class HopperForward {
  using Product = GroupProduct<Type>;
  static constexpr HopperForwardTiles kTiles = hopper_forward_tiles(Size);
  static constexpr int kKeys = kTiles.keys;
  using Queries = QueryTile<kHopperRows>;
  using Walk = TileWalk<kKeys>;
  using QueriesTile = SwizzledTile<Type, kHopperRows, Size>;
  using KeysTile = SwizzledTile<Type, kKeys, Size>;
  using QueryRing = Ring<QueriesTile::kBytes, kTiles.query_stages>;
  using KeyRing = Ring<KeysTile::kBytes, kTiles.stages>;
  using Scores = Accumulator<Product, 16, kKeys>;
  using Out = Accumulator<Product, 16, Size>;
  static constexpr int kBarriers = QueryRing::kBytes + 2 * KeyRing::kBytes;
  static_assert(kBarriers + QueryRing::kBarrierBytes + 2 * KeyRing::kBarrierBytes <= kTiles.lds_bytes());

 public:
  using Args = ForwardArgs;
  static constexpr int kThreads = kHopperThreads;
  static constexpr int kBlocksPerUnit = 1;
  static constexpr int kLdsBytes = kTiles.lds_bytes();

  static HIPATTN_DEVICE void run(const Args& args, unsigned block, char* lds) {
    HopperForward body(args, lds);

    take_roles<56>(
        [&]() HIPATTN_LAMBDA {
          body.for_each_tile(block, [&](const Queries& queries, const Walk& walk) HIPATTN_LAMBDA {
            if (!walk.is_empty()) body.load(queries, walk);
          });
        },
        [&](int wave) HIPATTN_LAMBDA {
          const Turns turns(wave / kGroupWaves);
          body.for_each_tile(block, [&](const Queries& queries, const Walk& walk) HIPATTN_LAMBDA {
            OnlineSoftmax<Type, Scores> softmax(args.inputs);
            Out out{};
            if (!walk.is_empty()) body.attend(turns, queries, walk, 16 * wave, softmax, out);
            store_finished<Type>(args, queries, 16 * wave, 0, softmax, out);
          });
        },
        body.q_, body.k_, body.v_);
  }

 private:
  HIPATTN_DEVICE HopperForward(const Args& args, char* lds)
      : args_(args), q_(lds, lds + kBarriers), k_(KeyRing::after(q_)), v_(KeyRing::after(k_)) {}

  template <class Work>
  HIPATTN_DEVICE void for_each_tile(unsigned block, const Work& work) const {
    for_each_head_tile(
        args_.order, args_.key_heads, block, [&](int sequence, int key_head, int tile) HIPATTN_LAMBDA {
          const Queries queries(args_.inputs, sequence, key_head, args_.order.tiles.value - 1 - tile);
          if (queries.written_rows() > 0)
            work(queries, Walk(queries.reach_of_any(0, kHopperRows), queries.reach_of_all(0, kHopperRows)));
        });
  }

  HIPATTN_DEVICE void load(const Queries& queries, const Walk& walk) {
    const AttentionArgs& inputs = args_.inputs;
    const Tokens& keys = queries.sequence().keys;
    q_.fill([&](char* slot) HIPATTN_LAMBDA {
      TileLoader<QueriesTile, kGroupThreads>().begin(
          QueriesTile(slot), queries.template source<Type>(inputs.q, 0, inputs.head_size));
    });
    const auto load_tile = [&](KeyRing& ring, const HeadsView& view, int columns, int first) HIPATTN_LAMBDA {
      const TokenRows<Type> rows(inputs.batch, view, keys, queries.key_head(), 0, columns);
      ring.fill([&](char* slot) HIPATTN_LAMBDA {
        begin_tokens(rows, KeysTile(slot), first, args_.has_interior_tiles && first + kKeys <= keys.length);
      });
    };
    // K runs a tile ahead of V.
    HIPATTN_NO_UNROLL
    for (int first = walk.first(); first <= walk.end(); first += kKeys) {
      if (first < walk.end()) load_tile(k_, inputs.k, inputs.head_size, first);
      if (first > walk.first()) load_tile(v_, inputs.v, inputs.value_size, first - kKeys);
    }
  }

  template <class Softmax>
  HIPATTN_DEVICE void attend(const Turns& turns, const Queries& queries, const Walk& walk, int first_row,
                             Softmax& softmax, Out& out) {
    const auto q = QueriesTile(q_.await()).rows_from(first_row);
    Scores scores;
    const auto start_scores = [&](char* keys) HIPATTN_LAMBDA {
      acquire_for_wgmma();
      turns.take();
      Product::template start<false>(scores, q, KeysTile(keys).rows_from());
    };
    const auto weigh = [&](bool is_interior, int first) HIPATTN_LAMBDA {
      k_.release();
      if (!is_interior) hide_unseen(QueriesByKeys<Scores>(args_.inputs, queries, first_row, first), scores);
      const auto factors = softmax.raise_maxima(scores);
      softmax.weigh(scores, factors);
      return factors;
    };

    start_scores(k_.await());
    turns.pass();
    Product::template wait<0>(scores);
    weigh(walk.starts_in_interior(), walk.first());
    auto weights = Product::as_operand(scores, nullptr);
    walk.after_first().for_each_tile([&](auto interior, int first, bool /*is_last*/) HIPATTN_LAMBDA {
      const KeysTile values(v_.await());
      start_scores(k_.await());
      Product::template start<true>(out, weights, values.columns_from());
      turns.pass();
      Product::template wait<1>(scores);
      const auto factors = weigh(decltype(interior)::kValue, first);
      v_.finish_before_waiting(scores);
      Product::template wait<0>(out);
      v_.release();
      weights = Product::as_operand(scores, nullptr);
      factors.apply_to(out);
    });
    q_.release();
    const KeysTile values(v_.await());
    acquire_for_wgmma();
    Product::multiply(out, weights, values.columns_from());
    v_.release();
  }

  const Args& args_;
  QueryRing q_;
  KeyRing k_, v_;
};

// Other NVIDIA targets of the same build get the ordinary kernel, which their plans don't name.
template <DType Type, KernelPath Path, int Size, int>
struct HopperAttentionForward : Choose<kHasWgmma, HopperForward<Type, Size>,
                                       AttentionForward<Type, Path, kAnyHeadSize, kGeneralForward>> {};

}  // namespace hipattn::kernels
