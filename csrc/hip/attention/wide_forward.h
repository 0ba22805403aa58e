// The forward's main loop for 16-bit heads too wide for one wavefront's registers. No product is computed
// twice.
//
// `peers` wavefronts share each 16 query rows. For Q K^T and the softmax they divide the keys, so a score is
// one sum over the whole depth, with the bits that backward recomputes. For P V they divide the columns. Q's
// first `held` columns stay in registers.
//
//   LDS    the rest of Q [rows, Size - held]
//          two or three stages     each a slice [keys, depth] of K or V, transposed where that is needed
//          P [rows, keys]
//          floats [rows, peers]    through which the peers agree on a row's maximum
//          KeyOffsets              in the paged variants
//
// A step passes K's slices, then V's, through the stages in turn. Each slice loads during the products with
// the `stages` - 1 before it, and takes one barrier. Sharing P takes one more.
#pragma once

#include "hip/attention/forward_rows.h"
#include "hip/attention/forward_tiles.h"
#include "hip/attention/hidden_keys.h"
#include "hip/attention/key_rows.h"
#include "hip/attention/tile_range.h"
#include "hip/tile/product.h"
#include "hip/tile/tile_loader.h"

namespace hipattn::kernels {

template <DType Type, int Size, int Variant>
class WideForward {
  using Product = TileProduct<Type, KernelPath::matrix>;
  static constexpr ForwardTiles kTiles = forward_tiles(Product::kKind, Size, Variant);
  static constexpr int kThreads = kTiles.threads();
  static constexpr int kPeers = kTiles.peers;
  static constexpr int kKeys = kTiles.keys;
  static constexpr int kWidth = kTiles.depth;
  static constexpr int kSlices = Size / kWidth;
  static constexpr int kHeldSlices = kTiles.held / kWidth;
  static constexpr int kStages = kTiles.stages;
  static constexpr int kAhead = kStages - 1;  // slices that are in flight during a product
  static_assert(kAhead >= 1 && kAhead <= kSlices);
  static constexpr int kOwnKeys = kKeys / kPeers;
  static constexpr int kOwnColumns = kWidth / kPeers;
  static constexpr int kFirstStage = kTiles.wide_stages();
  static constexpr int kStageBytes = kTiles.wide_stage_bytes();
  static constexpr int kWeights = kTiles.wide_weights();
  static constexpr int kRowValues = kTiles.wide_row_values();
  static constexpr int kKeyOffsets = kTiles.key_offsets();
  static constexpr bool kGeneral = Variant == kGeneralForward;

  // A wavefront's output holds its own columns of each slice.
  struct OwnColumns : Product {
    template <DType Out, class Tile, class Visit>
    static HIPATTN_DEVICE void emit(const Tile& tile, const Visit& visit) {
      Product::template emit<Out>(tile, [&](int r, unsigned column, const auto& run) HIPATTN_LAMBDA {
        visit(r, static_cast<int>(column / kOwnColumns * kWidth + column % kOwnColumns), run);
      });
    }
  };

  using Queries = QueryTile<kTiles.rows()>;
  using Rows = KeyRows<Product, Size, Variant, kKeys>;
  using Scores = Accumulator<Product, 16, kOwnKeys>;
  using Weights = typename Product::template Registers<16, kKeys>;
  using OutSlice = Accumulator<Product, 16, kOwnColumns>;
  using QuerySlice = LdsTile<Product, kTiles.rows(), kWidth, Sum::over_columns>;
  using KeySlice = LdsTile<Product, kKeys, kWidth, Sum::over_columns>;
  using ValueSlice = LdsTile<Product, kKeys, kWidth, Sum::over_rows>;
  using WeightsTile = LdsTile<Product, kTiles.rows(), kKeys, Sum::over_columns>;

 public:
  HIPATTN_DEVICE WideForward(const AttentionArgs& args, const Queries& queries, int /*first_value*/,
                             char* lds)
      : args_(args),
        queries_(queries),
        lds_(lds),
        // Neighbouring wavefronts go to different SIMDs, which decode's few rows then all keep busy.
        peer_(wave_index() % kPeers),
        kv_(args, queries.sequence().keys, queries.key_head(), 0, lds + kKeyOffsets),
        rows_(args, queries, wave_index() / kPeers * 16) {}

  HIPATTN_DEVICE void invalidate() { rows_.invalidate(); }
  HIPATTN_DEVICE void store(const ForwardArgs& args, const Split& split) {
    rows_.store(args, peer_ * kOwnColumns, split);
  }

  HIPATTN_DEVICE void attend(const TileRange<kKeys>& tiles, int /*whole_keys*/) {
    load_queries();
    const Range own{rows_.first_row(), rows_.first_row() + 16};
    map_.for_each_run(args_, queries_, own, 0, tiles, [&](const TileRange<kKeys>& run) HIPATTN_LAMBDA {
      kv_.open(run.first());
      for_each_slice<false, 0, kAhead>([&](int slice) HIPATTN_LAMBDA {
        load_while<false, KeySlice>(kv_.keys, run.first(), slice, slice, []() HIPATTN_LAMBDA {});
      });
      workgroup_sync();
      run.for_each_tile([&](auto interior, int first_key, bool is_last)
                            HIPATTN_LAMBDA { step<decltype(interior)::kValue>(first_key, is_last); });
    });
    rows_.for_each_sum([&](float& sum, int r) HIPATTN_LAMBDA { add_over_peers(sum, r); });
  }

 private:
  template <int Value>
  struct Constant {
    static constexpr int kValue = Value;
  };

  // Calls `use(Constant<slice>)`, since registers can't be indexed at run time.
  template <int Count = kSlices, class Use>
  static HIPATTN_DEVICE void with_constant(int slice, const Use& use) {
    if constexpr (Count > 1) with_constant<Count - 1>(slice, use);
    if (slice == Count - 1) use(Constant<Count - 1>{});
  }

  // Edge tiles keep the loop, so that their long loads are compiled once.
  template <bool Interior, int First, int End, class Visit>
  static HIPATTN_DEVICE void for_each_slice(const Visit& visit) {
    if constexpr (Interior || End - First <= 1) {
      HIPATTN_UNROLL
      for (int slice = First; slice < End; ++slice) visit(slice);
    } else {
      HIPATTN_NO_UNROLL
      for (int slice = First; slice < End; ++slice) visit(slice);
    }
  }

  // The stages take turns. A step has 2 * kSlices turns.
  HIPATTN_DEVICE char* stage(int turn) const {
    return lds_ + kFirstStage + static_cast<unsigned>(first_turn_ + turn) % kStages * kStageBytes;
  }

  // A slice that is held passes through the stages.
  HIPATTN_DEVICE QuerySlice query_slice(int slice) const {
    return QuerySlice(slice < kHeldSlices ? stage(0) : lds_ + (slice - kHeldSlices) * QuerySlice::kBytes);
  }

  HIPATTN_DEVICE void load_queries() {
    HIPATTN_NO_UNROLL
    for (int slice = 0; slice < kSlices; ++slice) {
      const QuerySlice tile = query_slice(slice);
      TileLoader<QuerySlice, kThreads> loader;
      loader.begin(tile, queries_.template source<Type>(args_.q, slice * kWidth, args_.head_size));
      loader.finish(tile);
      workgroup_sync();
      with_constant<kHeldSlices>(slice, [&](auto held) HIPATTN_LAMBDA {
        held_[decltype(held)::kValue] = Product::template hold<16>(tile.rows_from(rows_.first_row()));
      });
      workgroup_sync();
    }
  }

  // Fills the stage of `turn` while `work` reads another.
  template <bool Interior, class Slice, class Tokens, class Work>
  HIPATTN_DEVICE void load_while(const Tokens& tokens, int first_key, int slice, int turn, const Work& work,
                                 bool exists = true) {
    const Slice tile(stage(turn));
    typename Rows::template Loader<Slice, kThreads, false> loader;
    if constexpr (Interior) {
      tokens.begin_whole(loader, tile, first_key, slice * kWidth);
    } else if (exists) {
      loader.begin(tile, tokens.source(first_key, slice * kWidth));
    }
    work();
    end_batch_of_loads();  // or transposing V would move up, and wait for its loads before the product
    if (exists) loader.store(tile);
    close_copy_group();
    wait_for_copy_groups<kAhead - 1>();
  }

  template <bool Interior>
  HIPATTN_DEVICE void step(int first_key, bool is_last) {
    const TileFlags flags = Interior ? TileFlags{} : map_.at(first_key);
    const bool computes = rows_.template sees_any<Interior>(first_key, kKeys, flags);
    const int own_first_key = first_key + peer_ * kOwnKeys;
    kv_.advance(first_key);
    Scores scores{};
    const auto add_scores = [&](int slice) HIPATTN_LAMBDA {
      if (computes)
        with_constant(slice, [&](auto constant) HIPATTN_LAMBDA { multiply_keys(scores, constant); });
    };
    for_each_slice<Interior, 0, kSlices - kAhead>([&](int slice) HIPATTN_LAMBDA {
      load_while<Interior, KeySlice>(kv_.keys, first_key, slice + kAhead, slice + kAhead,
                                     [&]() HIPATTN_LAMBDA { add_scores(slice); });
      workgroup_sync();
    });
    for_each_slice<Interior, kSlices - kAhead, kSlices>([&](int slice) HIPATTN_LAMBDA {
      load_while<Interior, ValueSlice>(kv_.values, first_key, slice + kAhead - kSlices, slice + kAhead,
                                       [&]() HIPATTN_LAMBDA { add_scores(slice); });
      if (slice < kSlices - 1) workgroup_sync();
    });
    if (computes) {
      rows_.template modify_scores<Interior>(scores, own_first_key, flags);
      publish_maxima(scores);
    }
    workgroup_sync();

    Weights weights{};
    const auto weigh = [&]() HIPATTN_LAMBDA {
      if (computes) {
        rows_.template weigh<Interior>(scores, maxima(), own_first_key, flags);
        publish_weights(scores);
      }
      workgroup_sync();
      if (computes) weights = all_weights();
    };
    const auto add_values = [&](int slice) HIPATTN_LAMBDA {
      if (Interior && slice == 0) weigh();
      const ValueSlice tile(stage(kSlices + slice));
      if constexpr (!Interior && kGeneral) {
        const AttentionArgs& args = reread(args_);
        if (may_hold_hidden_keys(args, queries_, first_key, flags))
          clear_hidden_keys<kThreads>(args, queries_, tile, first_key);
      }
      if (computes)
        with_constant(slice, [&](auto constant) HIPATTN_LAMBDA { multiply_values(weights, tile, constant); });
    };
    // Dropout leaves no registers for a slice on its way.
    if constexpr (!Interior) weigh();
    for_each_slice<Interior, 0, kSlices - kAhead>([&](int slice) HIPATTN_LAMBDA {
      load_while<Interior, ValueSlice>(kv_.values, first_key, slice + kAhead, kSlices + slice + kAhead,
                                       [&]() HIPATTN_LAMBDA { add_values(slice); });
      workgroup_sync();
    });
    for_each_slice<Interior, kSlices - kAhead, kSlices>([&](int slice) HIPATTN_LAMBDA {
      load_while<Interior, KeySlice>(
          kv_.keys, first_key + kKeys, slice + kAhead - kSlices, kSlices + slice + kAhead,
          [&]() HIPATTN_LAMBDA { add_values(slice); }, !is_last);
      workgroup_sync();
    });
    if constexpr (2 * kSlices % kStages != 0) first_turn_ = (first_turn_ + 2 * kSlices) % kStages;
  }

  template <int Slice>
  HIPATTN_DEVICE void multiply_keys(Scores& scores, Constant<Slice> /*slice*/) const {
    const auto keys = KeySlice(stage(Slice)).rows_from(peer_ * kOwnKeys);
    if constexpr (Slice < kHeldSlices) {
      Product::multiply(scores, held_[Slice], keys);
    } else {
      Product::multiply(scores, query_slice(Slice).rows_from(rows_.first_row()), keys);
    }
  }

  template <int Slice>
  HIPATTN_DEVICE void multiply_values(const Weights& weights, const ValueSlice& tile,
                                      Constant<Slice> /*slice*/) {
    auto& out = rows_.out().at;
    constexpr int kFirst = Slice * OutSlice::kColumnSlots;
    OutSlice sums;
    sums.for_each([&](float& sum, int r, int c) HIPATTN_LAMBDA { sum = out[r][kFirst + c]; });
    Product::multiply(sums, weights, tile.columns_from(peer_ * kOwnColumns));
    sums.for_each([&](float sum, int r, int c) HIPATTN_LAMBDA { out[r][kFirst + c] = sum; });
  }

  // The peers' floats for one of the lane's rows.
  HIPATTN_DEVICE float* row_values(int r) const {
    return reinterpret_cast<float*>(lds_ + kRowValues) + (rows_.first_row() + Scores::row(r)) * kPeers;
  }

  HIPATTN_DEVICE void publish_maxima(const Scores& scores) const {
    HIPATTN_UNROLL
    for (int r = 0; r < Scores::kRowSlots; ++r) {
      float max = scores.at[r][0];
      HIPATTN_UNROLL
      for (const float score : scores.at[r]) max = larger(max, score);
      max = Scores::reduce_row(max, Larger{});
      if (Scores::leads_row()) row_values(r)[peer_] = max;
    }
  }

  // Values whose largest in each row is that of all the peers' scores.
  HIPATTN_DEVICE auto maxima() const {
    struct {
      float at[Scores::kRowSlots][kPeers];
    } all;
    HIPATTN_UNROLL
    for (int r = 0; r < Scores::kRowSlots; ++r) {
      HIPATTN_UNROLL
      for (int peer = 0; peer < kPeers; ++peer) all.at[r][peer] = row_values(r)[peer];
    }
    return all;
  }

  // The epilogue adds up the lanes of a row, so one of them takes the whole sum.
  HIPATTN_DEVICE void add_over_peers(float& sum, int r) const {
    const float own = Scores::reduce_row(sum, Plus{});
    if (Scores::leads_row()) row_values(r)[peer_] = own;
    workgroup_sync();
    sum = 0;
    HIPATTN_UNROLL
    for (int peer = 0; peer < kPeers; ++peer) sum += Scores::leads_row() ? row_values(r)[peer] : 0;
    workgroup_sync();
  }

  HIPATTN_DEVICE void publish_weights(const Scores& weights) const {
    const WeightsTile tile(lds_ + kWeights);
    // A lane's columns come in runs, which rounding packs into words.
    constexpr int kRun = Product::kKind.reads_across_rows() ? 2 : kChunkLength<Type>;
    HIPATTN_UNROLL
    for (int r = 0; r < Scores::kRowSlots; ++r) {
      HIPATTN_UNROLL
      for (int c = 0; c < Scores::kColumnSlots; c += kRun) {
        Run<Type, kRun> run;
        HIPATTN_UNROLL
        for (int w = 0; w < kRun / 2; ++w)
          run.word[w] = pack_operand<Type>(weights.at[r][c + 2 * w], weights.at[r][c + 2 * w + 1]);
        run.store(tile.row_major(rows_.first_row() + Scores::row(r), peer_ * kOwnKeys + Scores::column(c)));
      }
    }
  }

  HIPATTN_DEVICE Weights all_weights() const {
    return Product::template hold<16>(WeightsTile(lds_ + kWeights).rows_from(rows_.first_row()));
  }

  const AttentionArgs& args_;
  const Queries& queries_;
  char* lds_;
  int peer_;
  int first_turn_ = 0;  // of the step
  Rows kv_;
  typename Product::template Held<16, kWidth> held_[kHeldSlices]{};
  ForwardRows<Product, Queries, Scores, Accumulator<OwnColumns, 16, Size / kPeers>, Variant, Rows::kMayBeFp8>
      rows_;
  Choose<kGeneral, TileMap<kKeys>, NoTileMap<kKeys>> map_;
};

}  // namespace hipattn::kernels
