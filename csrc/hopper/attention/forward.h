// Attention's forward pass on Hopper, for what attention/forward.h's plain and score-mod variants take. It
// shares that kernel's windows, score rules and softmax, and has its own loop. `Size` bounds the head sizes,
// and the variant holds the number of warpgroups that compute (tiles.h).
//
// A persistent workgroup takes tile after tile of query rows, 64 for each of those groups. One more group
// loads. Two groups ping-pong: one's P V and next Q K^T run during the other's softmax. Four hide more of a
// narrow head's waits.
//
//   LDS    Q [rows, Size], `query_stages` times
//          K [keys, Size] and V [keys, Size], `stages` times each
//          (these three have 64 columns or more, or are transposed where memory holds them so)
//          each wave's rounded output [16, 64]
//          each wave's MaskTile, with kModifiesScores
//          TileMetadata, once more than Q
//          two barriers for each slot
#pragma once

#include "hip/attention/forward.h"
#include "hopper/attention/edge_softmax.h"
#include "hopper/attention/forward_output.h"
#include "hopper/attention/hidden_keys.h"
#include "hopper/attention/persistent.h"
#include "hopper/attention/producer.h"
#include "hopper/attention/tile_metadata.h"

namespace hipattn::kernels {

template <DType Type, int Size, int Variant>
class HopperForward {
  using Product = WarpgroupProduct<Type>;
  static constexpr HopperForwardTiles kTiles = hopper_forward_tiles(Size, Variant);
  static constexpr int kGroups = kTiles.groups;
  static constexpr int kRows = kTiles.rows();
  static constexpr int kKeys = kTiles.keys;
  using Queries = QueryTile<kRows>;
  using Walk = TileRange<kKeys>;
  static constexpr bool kModifies = Variant == kModifiesScores;
  static constexpr bool kMayTransposeAny = (Variant & kMayTranspose) != 0;
  template <int Rows>
  using RowMajor = WgmmaTile<Type, Rows, kTiles.width()>;
  template <int Rows>
  using Transposed = WgmmaTile<Type, Size, Rows>;
  using QueryRing = Ring<RowMajor<kRows>::kBytes, kTiles.query_stages>;
  using KeyRing = Ring<RowMajor<kKeys>::kBytes, kTiles.stages>;
  using Metadata = TileMetadata<kRows>;
  using MetadataRing = Ring<sizeof(Metadata), kTiles.metadata_stages()>;
  using Scores = Accumulator<Product, 16, kKeys>;
  using Out = Accumulator<Product, 16, Size>;
  using Softmax = OnlineSoftmax<Type, Scores>;
  using Weights = typename Product::template Registers<16, kKeys>;
  static constexpr int kProducerRegisters = kGroups == 4 ? 64 : Size <= 64 ? 120 : Size == 256 ? 56 : 88;
  using Loader = Producer<kProducerRegisters>;
  static constexpr bool kPingPongs = kGroups == 2;
  static_assert(sizeof(Metadata) == kTiles.metadata_bytes());
  static constexpr int kOutput = QueryRing::kBytes + 2 * KeyRing::kBytes;
  static constexpr int kMaskTiles = kOutput + kRows / 16 * kStagedRowsBytes;
  static constexpr int kMetadata = kMaskTiles + kTiles.mask_bytes;
  static constexpr int kBarriers = kMetadata + MetadataRing::kBytes;
  static_assert(kBarriers + MetadataRing::kBarrierBytes + QueryRing::kBarrierBytes +
                    2 * KeyRing::kBarrierBytes <=
                kTiles.lds_bytes());

 public:
  static constexpr int kThreads = kTiles.threads();
  static constexpr int kWorkgroupsPerCu = 1;
  static constexpr int kLdsBytes = kTiles.lds_bytes();

  static HIPATTN_DEVICE void run(const HopperForwardArgs& args, unsigned workgroup, char* lds) {
    HopperForward body(args, lds);
    if (thread_index() == kGroupThreads) {
      for (const TensorMap* map : {&args.q, &args.k, &args.v}) {
        if (map->exists) prefetch_map(map->opaque);
      }
    }
    specialize_warps<kProducerRegisters, kGroups>(
        [&]() HIPATTN_LAMBDA { body.load_tiles(workgroup); },
        [&](int wave) HIPATTN_LAMBDA {
          char* const output_lds = lds + kOutput + wave * kStagedRowsBytes;
          if constexpr (kModifies) {
            body.compute_modified_tiles(workgroup, 16 * wave, output_lds, lds + kMaskTiles);
          } else {
            body.compute_tiles(16 * wave, output_lds);
          }
        },
        body.metadata_, body.q_, body.k_, body.v_);
  }

 private:
  HIPATTN_DEVICE HopperForward(const HopperForwardArgs& args, char* lds)
      : args_(args),
        metadata_(lds + kMetadata, lds + kBarriers),
        q_(lds, lds + kBarriers + MetadataRing::kBarrierBytes),
        k_(KeyRing::after(q_)),
        v_(KeyRing::after(k_)) {}

  static HIPATTN_DEVICE bool transposes(const TensorMap& map) {
    return kMayTransposeAny && map.is_transposed;
  }

  template <class Work>
  HIPATTN_DEVICE void for_each_query_tile(unsigned workgroup, const Work& work) const {
    for_each_head_tile(args_.order, args_.key_heads, workgroup,
                       [&](int sequence, int group, int tile) HIPATTN_LAMBDA {
                         if constexpr (kModifies)
                           tile = args_.by_work.at(sequence, group, args_.order.rank_of(tile), tile);
                         const Queries queries(args_.inputs, sequence, group, tile);
                         if (queries.written_rows() > 0) work(queries);
                       });
  }

  HIPATTN_DEVICE void load_tiles(unsigned workgroup) {
    Loader loader;
    for_each_query_tile(workgroup, [&](const Queries& queries) HIPATTN_LAMBDA { load(loader, queries); });
    metadata_.fill([&](char* slot) HIPATTN_LAMBDA {
      if (thread_index() == 0) reinterpret_cast<Metadata*>(slot)->written_rows = 0;
    });
  }

  // Fills the ring's next slot with `Rows` rows.
  template <Pace Wanted, int Rows, class Slots, class SourceIn>
  static HIPATTN_DEVICE void fill(Loader& loader, Slots& ring, const TensorMap& map, const HeadsView& view,
                                  const TilePlace& place, const SourceIn& source_in) {
    ring.fill([&](char* slot) HIPATTN_LAMBDA {
      if constexpr (kMayTransposeAny) {
        if (map.is_transposed)
          return loader.template begin_transposed<Wanted>(Transposed<Rows>(slot), ring.filling(), map, view,
                                                          place, source_in);
      }
      loader.template begin<Wanted>(RowMajor<Rows>(slot), ring.filling(), map, view, place, source_in);
    });
  }

  // Calls `use` with a slot's tile as an operand, from row `first`, of a product that sums over its columns.
  template <int Rows, class Use>
  static HIPATTN_DEVICE void read_rows(const TensorMap& map, char* slot, int first, const Use& use) {
    if (transposes(map)) {
      use(Transposed<Rows>(slot).columns_from(first));
    } else {
      use(RowMajor<Rows>(slot).rows_from(first));
    }
  }

  HIPATTN_DEVICE void load(Loader& loader, const Queries& queries) {
    const AttentionArgs& inputs = args_.inputs;
    const Tokens& keys = queries.sequence().keys;
    const Walk walk(queries.visible_to_any(0, kRows), {});
    const TilePlace rows = place_of(inputs, queries);
    if (!walk.is_empty()) {
      fill<Pace::one_tile, kRows>(loader, q_, args_.q, inputs.q, rows,
                                  [&](const HeadsView& q) HIPATTN_LAMBDA {
                                    return queries.template source<Type>(q, 0, inputs.head_size);
                                  });
    }
    const auto keys_from = [&](int first) HIPATTN_LAMBDA {
      return TilePlace{keys,  inputs.batch.key_capacity,   first, queries.key_head(),
                       false, first + kKeys <= keys.length};
    };
    const auto load_tile = [&](KeyRing& ring, const TensorMap& map, const HeadsView& view, int columns,
                               int first) HIPATTN_LAMBDA {
      fill<Pace::stream, kKeys>(
          loader, ring, map, view, keys_from(first), [&](const HeadsView& same) HIPATTN_LAMBDA {
            return TokenRows<Type>(inputs.batch, same, keys, queries.key_head(), 0, columns).source(first);
          });
    };
    const auto write_metadata = [&]() HIPATTN_LAMBDA {
      const TilePlace last = keys_from(walk.end() - kKeys);
      const bool uses_tma_alone = rows.suits_tma(args_.q, transposes(args_.q)) &&
                                  last.suits_tma(args_.k, transposes(args_.k)) &&
                                  last.suits_tma(args_.v, transposes(args_.v));
      metadata_.fill([&](char* slot) HIPATTN_LAMBDA {
        reinterpret_cast<Metadata*>(slot)->write(args_, queries, walk, uses_tma_alone);
      });
    };
    // K runs a tile ahead of V.
    const auto load_run = [&](const Walk& run) HIPATTN_LAMBDA {
      HIPATTN_NO_UNROLL
      for (int first = run.first(); first <= run.end(); first += kKeys) {
        if (first < run.end()) load_tile(k_, args_.k, inputs.k, inputs.head_size, first);
        if (first > run.first()) {
          load_tile(v_, args_.v, inputs.v, inputs.value_size, first - kKeys);
        } else if constexpr (!kModifies) {
          write_metadata();
        }
      }
    };
    if constexpr (kModifies) {
      write_metadata();
      if (!walk.is_empty()) TileMap<kKeys>().for_each_run(inputs, queries, {0, 0}, 0, walk, load_run);
    } else {
      load_run(walk);
    }
  }

  HIPATTN_DEVICE void compute_tiles(int first_row, char* output_lds) {
    const PingPong ping_pong(kPingPongs ? first_row / 64 : 0);
    HIPATTN_NO_UNROLL
    for (;; metadata_.release()) {
      const auto& metadata = *reinterpret_cast<const Metadata*>(metadata_.await());
      if (metadata.written_rows == 0) break;
      Softmax softmax(args_.inputs);
      Out out{};
      if (metadata.first_key < metadata.end_key) {
        if (!kPingPongs && HIPATTN_RARELY((first_row & -64) >= metadata.real_rows)) {
          pass_tiles(metadata);
        } else {
          attend(ping_pong, metadata, first_row, softmax, out);
        }
      }
      HopperOutput<Type, Out, Metadata>(args_, metadata, first_row, output_lds).store(softmax, out);
    }
  }

  // These groups find their rows themselves, since the masks need more of them than TileMetadata holds.
  HIPATTN_DEVICE void compute_modified_tiles(unsigned workgroup, int first_row, char* output_lds,
                                             char* mask_lds) {
    const PingPong ping_pong(first_row / 64);
    const AttentionArgs& inputs = args_.inputs;
    for_each_query_tile(workgroup, [&](const Queries& queries) HIPATTN_LAMBDA {
      ForwardRows<Product, Queries, Scores, Out, kScoreModForward> rows(inputs, queries, first_row, mask_lds);
      const Walk walk(queries.visible_to_any(0, kRows), queries.visible_to_all(0, kRows));
      const auto& metadata = *reinterpret_cast<const Metadata*>(metadata_.await());
      if (!walk.is_empty()) attend_with_mods(ping_pong, queries, walk, metadata.needs_fence, rows);
      rows.finish();
      HopperOutput<Type, Out, Metadata>(args_, metadata, first_row, output_lds)
          .store(rows.softmax(), rows.out());
      metadata_.release();
    });
  }

  template <class Rows>
  HIPATTN_DEVICE void attend_with_mods(const PingPong& ping_pong, const Queries& queries, const Walk& walk,
                                       bool needs_fence, Rows& rows) {
    const int first_row = rows.first_row();
    Out& out = rows.out();
    TileMap<kKeys, true> map;
    map.for_each_run(
        args_.inputs, queries, {first_row, first_row + 16}, 0, walk, [&](const Walk& run) HIPATTN_LAMBDA {
          rows.mods().fetch(run.first(), map.at(run.first()));
          const auto q = RowMajor<kRows>(q_.await()).rows_from(first_row);
          Product::template wait<0>(out);
          ping_pong.take();
          run.for_each_tile_as_edge([&](int first) HIPATTN_LAMBDA {
            Scores scores;
            const RowMajor<kKeys> keys(k_.await());
            if (needs_fence) fence_async_proxy();
            Product::template start<false, Size>(scores, q, keys.rows_from());
            ping_pong.pass();
            const TileFlags flags = map.at(first),
                            next_flags = map.at(first + kKeys).unless(first + kKeys == run.end());
            Product::template wait<0>(scores, out);
            k_.release();
            if (first != run.first()) v_.release();
            const auto weigh = [&](auto form) HIPATTN_LAMBDA {
              rows.template modify_scores<decltype(form)::kValue>(scores, first, form.known(flags));
              rows.mods().fetch(first + kKeys, next_flags);
              rows.template weigh<decltype(form)::kValue>(scores, scores, first, form.known(flags));
            };
            if (!with_interior_form(flags, weigh)) weigh(EdgeStep{});
            const Weights weights = Product::as_operand(scores, nullptr);
            const RowMajor<kKeys> values(v_.await());
            if (needs_fence) fence_async_proxy();
            clear_hidden_keys_in_group(args_.inputs, queries, values, first, flags);
            ping_pong.take();
            Product::template start<true>(out, weights, values.columns_from());
          });
          ping_pong.pass();
          Product::template wait<0>(out);
          v_.release();
        });
    q_.pass();
  }

  // For a group that has no rows.
  HIPATTN_DEVICE void pass_tiles(const Metadata& metadata) {
    q_.pass();
    HIPATTN_NO_UNROLL
    for (int first = metadata.first_key; first < metadata.end_key; first += kKeys) {
      k_.pass();
      v_.pass();
    }
  }

  HIPATTN_DEVICE void attend(const PingPong& ping_pong, const Metadata& metadata, int first_row,
                             Softmax& softmax, Out& out) {
    char* const queries = q_.await();
    const bool needs_fence = metadata.needs_fence;
    const int end = metadata.end_key;
    const EdgeSoftmax<Product, Scores, Metadata> edge(metadata, first_row);
    const auto await = [&](KeyRing& ring) HIPATTN_LAMBDA {
      char* const slot = ring.await();
      if (needs_fence) fence_async_proxy();
      return slot;
    };
    const int begin = metadata.first_key;
    // Or its zeros are written while a product runs, and all then run one by one.
    Product::template wait<0>(out);
    if constexpr (kPingPongs) ping_pong.take();
    HIPATTN_NO_UNROLL
    for (int first = begin; first < end; first += kKeys) {
      Scores scores;
      char* const keys = await(k_);
      read_rows<kRows>(args_.q, queries, first_row, [&](const auto& q) HIPATTN_LAMBDA {
        read_rows<kKeys>(args_.k, keys, 0, [&](const auto& k) HIPATTN_LAMBDA {
          Product::template start<false, Size>(scores, q, k);
        });
      });
      if constexpr (kPingPongs) ping_pong.pass();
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
      char* const values = await(v_);
      if constexpr (kPingPongs) ping_pong.take();
      if (transposes(args_.v)) {
        Product::template start<true>(out, weights, Transposed<kKeys>(values).rows_from());
      } else {
        Product::template start<true>(out, weights, RowMajor<kKeys>(values).columns_from());
      }
      // The next scores need the weights' registers.
      if constexpr (kGroups == 4) Product::template wait<0>(out);
    }
    if constexpr (kPingPongs) ping_pong.pass();
    q_.release();
    Product::template wait<0>(out);
    v_.release();
  }

  const HopperForwardArgs& args_;
  MetadataRing metadata_;
  QueryRing q_;
  KeyRing k_, v_;
};

template <DType Type, KernelPath Path, int Size, int Variant>
struct HopperAttentionForward : Choose<kHasWgmma, HopperForward<Type, Size, Variant>,
                                       AttentionForward<Type, Path, kAnyHeadSize, kGeneralForward>> {
  using Args = HopperForwardArgs;
};

}  // namespace hipattn::kernels
