// Attention's forward pass on Hopper, for what attention/forward.h's plain variant takes. It shares that
// kernel's windows and softmax, and has its own loop. `Size` bounds the head sizes, and the variant is the
// number of groups of waves that compute.
//
// A block stays on its multiprocessor and takes tile after tile of query rows, 64 for each of those groups.
// One more group loads. Two groups take turns: one's P V and next Q K^T run during the other's softmax. Four
// hide more of a narrow head's waits.
//
//   LDS    Q [rows, Size], `query_stages` times
//          K [keys, Size] and V [keys, Size], `stages` times each
//          each wave's rounded output [16, 64]
//          TileNotes, once more than Q
//          two barriers for each slot
#pragma once

#include "hip/attention/forward.h"
#include "hip/hopper/attention_work.h"
#include "hip/hopper/edge_softmax.h"
#include "hip/hopper/forward_output.h"
#include "hip/hopper/loading_group.h"
#include "hip/hopper/tile_notes.h"

namespace hipattn::kernels {

template <DType Type, int Size, int Groups>
class HopperForward {
  using Product = GroupProduct<Type>;
  static constexpr HopperForwardTiles kTiles = hopper_forward_tiles(Size, Groups);
  static constexpr int kRows = kTiles.rows();
  static constexpr int kKeys = kTiles.keys;
  using Queries = QueryTile<kRows>;
  using Walk = TileWalk<kKeys>;
  using QueriesTile = SwizzledTile<Type, kRows, Size>;
  using KeysTile = SwizzledTile<Type, kKeys, Size>;
  using QueryRing = Ring<QueriesTile::kBytes, kTiles.query_stages>;
  using KeyRing = Ring<KeysTile::kBytes, kTiles.stages>;
  using Notes = TileNotes<kRows>;
  using NotesRing = Ring<sizeof(Notes), kTiles.notes_stages()>;
  using Scores = Accumulator<Product, 16, kKeys>;
  using Out = Accumulator<Product, 16, Size>;
  using Softmax = OnlineSoftmax<Type, Scores>;
  using Weights = typename Product::template Registers<16, kKeys>;
  static constexpr int kLoadingRegisters = Groups == 4 ? 64 : Size == 64 ? 120 : Size == 256 ? 56 : 88;
  using Loader = LoadingGroup<kLoadingRegisters>;
  static constexpr bool kTakesTurns = Groups == 2;
  static_assert(sizeof(Notes) == kTiles.notes_bytes());
  static constexpr int kOutput = QueryRing::kBytes + 2 * KeyRing::kBytes;
  static constexpr int kNotes = kOutput + kRows / 16 * kStagedRowsBytes;
  static constexpr int kBarriers = kNotes + NotesRing::kBytes;
  static_assert(kBarriers + NotesRing::kBarrierBytes + QueryRing::kBarrierBytes +
                    2 * KeyRing::kBarrierBytes <=
                kTiles.lds_bytes());

 public:
  static constexpr int kThreads = kTiles.threads();
  static constexpr int kBlocksPerUnit = 1;
  static constexpr int kLdsBytes = kTiles.lds_bytes();

  static HIPATTN_DEVICE void run(const HopperForwardArgs& args, unsigned block, char* lds) {
    HopperForward body(args, lds);
    if (thread_index() == kGroupThreads) {
      for (const TensorMap* map : {&args.q, &args.k, &args.v}) {
        if (map->exists) prefetch_map(map->opaque);
      }
    }
    take_roles<kLoadingRegisters, Groups>(
        [&]() HIPATTN_LAMBDA { body.load_tiles(block); },
        [&](int wave)
            HIPATTN_LAMBDA { body.compute_tiles(16 * wave, lds + kOutput + wave * kStagedRowsBytes); },
        body.notes_, body.q_, body.k_, body.v_);
  }

 private:
  HIPATTN_DEVICE HopperForward(const HopperForwardArgs& args, char* lds)
      : args_(args),
        notes_(lds + kNotes, lds + kBarriers),
        q_(lds, lds + kBarriers + NotesRing::kBarrierBytes),
        k_(KeyRing::after(q_)),
        v_(KeyRing::after(k_)) {}

  HIPATTN_DEVICE void load_tiles(unsigned block) {
    Loader loader;
    for_each_head_tile(
        args_.order, args_.key_heads, block, [&](int sequence, int key_head, int tile) HIPATTN_LAMBDA {
          const Queries queries(args_.inputs, sequence, key_head, args_.order.tiles.value - 1 - tile);
          if (queries.written_rows() > 0) load(loader, queries);
        });
    notes_.fill([&](char* slot) HIPATTN_LAMBDA {
      if (thread_index() == 0) reinterpret_cast<Notes*>(slot)->written_rows = 0;
    });
  }

  HIPATTN_DEVICE void load(Loader& loader, const Queries& queries) {
    const AttentionArgs& inputs = args_.inputs;
    const Tokens& keys = queries.sequence().keys;
    const Walk walk(queries.reach_of_any(0, kRows), {});
    const TilePlace rows = place_of(inputs, queries);
    if (!walk.is_empty()) {
      q_.fill([&](char* slot) HIPATTN_LAMBDA {
        loader.template begin<Pace::one_tile>(QueriesTile(slot), q_.filling(), args_.q, inputs.q, rows,
                                              [&](const HeadsView& q) HIPATTN_LAMBDA {
                                                return queries.template source<Type>(q, 0, inputs.head_size);
                                              });
      });
    }
    const auto keys_from = [&](int first) HIPATTN_LAMBDA {
      return TilePlace{keys,  inputs.batch.key_capacity,   first, queries.key_head(),
                       false, first + kKeys <= keys.length};
    };
    const auto load_tile = [&](KeyRing& ring, const TensorMap& map, const HeadsView& view, int columns,
                               int first) HIPATTN_LAMBDA {
      ring.fill([&](char* slot) HIPATTN_LAMBDA {
        loader.template begin<Pace::stream>(
            KeysTile(slot), ring.filling(), map, view, keys_from(first),
            [&](const HeadsView& same) HIPATTN_LAMBDA {
              return TokenRows<Type>(inputs.batch, same, keys, queries.key_head(), 0, columns).source(first);
            });
      });
    };
    // K runs a tile ahead of V.
    HIPATTN_NO_UNROLL
    for (int first = walk.first(); first <= walk.end(); first += kKeys) {
      if (first < walk.end()) load_tile(k_, args_.k, inputs.k, inputs.head_size, first);
      if (first > walk.first()) {
        load_tile(v_, args_.v, inputs.v, inputs.value_size, first - kKeys);
        continue;
      }
      const bool uses_engine_alone =
          rows.suits_engine(args_.q) && args_.v.exists && keys_from(walk.end() - kKeys).suits_engine(args_.k);
      notes_.fill([&](char* slot) HIPATTN_LAMBDA {
        reinterpret_cast<Notes*>(slot)->write(args_, queries, walk, uses_engine_alone);
      });
    }
  }

  HIPATTN_DEVICE void compute_tiles(int first_row, char* output_lds) {
    const Turns turns(kTakesTurns ? first_row / 64 : 0);
    HIPATTN_NO_UNROLL
    for (;; notes_.release()) {
      const auto& notes = *reinterpret_cast<const Notes*>(notes_.await());
      if (notes.written_rows == 0) break;
      Softmax softmax(args_.inputs);
      Out out{};
      if (notes.first_key < notes.end_key) attend(turns, notes, first_row, softmax, out);
      HopperOutput<Type, Out, Notes>(args_, notes, first_row, output_lds).store(softmax, out);
    }
  }

  HIPATTN_DEVICE void attend(const Turns& turns, const Notes& notes, int first_row, Softmax& softmax,
                             Out& out) {
    const auto q = QueriesTile(q_.await()).rows_from(first_row);
    const bool needs_fence = notes.needs_fence;
    const int end = notes.end_key;
    const EdgeSoftmax<Product, Scores, Notes> edge(notes, first_row);
    const auto await = [&](KeyRing& ring) HIPATTN_LAMBDA {
      const KeysTile tile(ring.await());
      if (needs_fence) acquire_for_wgmma();
      return tile;
    };
    const int begin = notes.first_key;
    Product::template wait<0>(
        out);  // or its zeros are written while a product runs, and all then run one by one
    if constexpr (kTakesTurns) turns.take();
    HIPATTN_NO_UNROLL
    for (int first = begin; first < end; first += kKeys) {
      Scores scores;
      Product::template start<false>(scores, q, await(k_).rows_from());
      if constexpr (kTakesTurns) turns.pass();
      Product::template wait<0>(scores, out);
      k_.release();
      if (first != begin) v_.release();

      Weights weights;
      if (HIPATTN_RARELY(edge.applies_to(first))) {
        edge.raise_maxima(softmax, scores, first).apply_to(out);
        edge.weigh(softmax, scores, first, weights);
      } else {
        auto factors = softmax.raise_maxima(scores);
        factors.any_rose |= Size <= 64;  // without a branch, the work fills the gaps between the exponentials
        factors.apply_to(out);
        softmax.weigh(scores, factors);
        weights = Product::as_operand(scores, nullptr);
      }
      const KeysTile values = await(v_);
      if constexpr (kTakesTurns) turns.take();
      Product::template start<true>(out, weights, values.columns_from());
      if constexpr (Groups == 4)
        Product::template wait<0>(out);  // the next scores need the weights' registers
    }
    if constexpr (kTakesTurns) turns.pass();
    q_.release();
    Product::template wait<0>(out);
    v_.release();
  }

  const HopperForwardArgs& args_;
  NotesRing notes_;
  QueryRing q_;
  KeyRing k_, v_;
};

// Other NVIDIA targets of the same build get the ordinary kernel, which their plans don't name.
template <DType Type, KernelPath Path, int Size, int Groups>
struct HopperAttentionForward : Choose<kHasWgmma, HopperForward<Type, Size, Groups>,
                                       AttentionForward<Type, Path, kAnyHeadSize, kGeneralForward>> {
  using Args = HopperForwardArgs;
};

}  // namespace hipattn::kernels
