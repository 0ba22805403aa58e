// Attention's forward pass on Hopper, for decode and small problems, with pages and split-KV. A workgroup is
// one warpgroup, so that several share a multiprocessor and hide each other's waits. `Size` bounds the head
// sizes.
//
// Each wave keeps 16 query rows in registers. All of them load.
//
//   LDS    K [64 keys, Size] and V [64 keys, Size], `stages` times; transposed where memory holds them so
//          Q [rows, Size] passes through the last stage
#pragma once

#include "hip/attention/forward.h"
#include "hopper/attention/key_stream.h"
#include "hopper/attention/tiles.h"

namespace hipattn::kernels {

template <DType Type, int Size>
class CompactForward {
  using Product = WarpgroupProduct<Type>;
  static constexpr CompactForwardTiles kTiles = compact_forward_tiles(Size);
  static constexpr int kKeys = kCompactKeys;
  static constexpr int kRows = kCompactRows;
  static constexpr int kStages = kTiles.stages;
  using Queries = QueryTile<kRows>;
  using WaveQueries = LdsTile<Product, 16, Size, Sum::over_columns>;
  using Tile = WgmmaTile<Type, kKeys, Size>;
  using Stream = KeyStream<Tile, Queries>;
  using FastPaths = typename Stream::FastPath[2];
  using Scores = Accumulator<Product, 16, kKeys>;
  static_assert(kRows / 16 * WaveQueries::kBytes <= 2 * Tile::kBytes);

 public:
  using Args = ForwardArgs;
  static constexpr int kThreads = kGroupThreads;
  static constexpr int kWorkgroupsPerCu = kTiles.occupancy;
  static constexpr int kLdsBytes = kTiles.lds_bytes();

  static HIPATTN_DEVICE void run(const Args& args, unsigned workgroup, char* lds) {
    let_next_kernel_start();
    const ForwardPlace place = scheduled_place<kRows, false>(args, workgroup);
    const Split& split = place.split;
    const Queries queries(args.inputs, {place.sequence, place.tile}, place.group);
    if (queries.written_rows() <= 0) return;

    CompactForward body(args, queries, lds);
    const auto walk = TileRange<kKeys>(queries.visible_to_any(0, kRows), queries.visible_to_all(0, kRows))
                          .share(split.index, split.count);
    if (queries.sequence().is_invalid ||
        has_bad_page(args.inputs, queries.sequence(), walk, split.index, split.count.value)) {
      body.softmax_.invalidate();
    } else if (!walk.is_empty()) {
      body.attend(walk);
    }
    if (body.first_row_ >= queries.written_rows()) return;
    if (split.count.value > 1) {
      store_partial(args, queries, body.first_row_, 0, split, body.softmax_, body.out_);
    } else {
      store_finished<Type>(args, queries, body.first_row_, 0, body.softmax_, body.out_);
    }
  }

 private:
  enum Operand : int { kK, kV };

  HIPATTN_DEVICE CompactForward(const Args& args, const Queries& queries, char* lds)
      : args_(args.inputs),
        queries_(queries),
        lds_(lds),
        first_row_(16 * wave_index()),
        hint_(reads_lines_alone(args)),
        softmax_(args.inputs) {}

  // Whether no other workgroup wants the cache lines that this one reads, for other rows or a neighbouring
  // head.
  static HIPATTN_DEVICE bool reads_lines_alone(const Args& args) {
    const int size = args.inputs.head_size;
    return args.order.has_one_tile() &&
           (size % kPanelColumns<Type> == 0 || args.inputs.k.position_stride == size);
  }

  // The first rounds only fill the stages.
  HIPATTN_DEVICE void attend(const TileRange<kKeys>& walk) {
    begin_queries();
    const FastPaths fast_paths{stream_of(kK).fast_path(), stream_of(kV).fast_path()};
    const Range seen_by_wave = queries_.visible_to_all(first_row_, 16);
    const bool has_rows = first_row_ < queries_.real_rows();
    typename Product::template Registers<16, Size> q{};

    HIPATTN_NO_UNROLL
    for (int first = walk.first() - (kStages - 1) * kKeys, filled = 0; first < walk.end(); first += kKeys) {
      const int stage = filled == kStages - 1 ? 0 : filled + 1;
      const bool computes = first >= walk.first();
      if (computes) {
        wait_for_copy_groups<kStages - 2>();
        if (first == walk.first()) {
          wave_sync();
          q = Product::template hold<16>(staged_queries().rows_from());
        }
        publish(fast_paths, stage, first);
      }
      if (const int ahead = first + (kStages - 1) * kKeys; ahead < walk.end())
        fetch(fast_paths, filled, ahead);
      close_copy_group();
      filled = stage;
      if (!computes) continue;

      Scores scores;
      multiply<kK>(scores, q, stage);
      if (has_rows) {
        if (HIPATTN_RARELY(!seen_by_wave.covers(first, kKeys)))
          apply_window_mask(QueriesByKeys<Scores>(args_, queries_, first_row_, first), scores);
        auto factors = softmax_.raise_maxima(scores);
        factors.any_rose |= Size <= 64;  // without a branch, the work fills the gaps between the exponentials
        factors.apply_to(out_);
        softmax_.weigh(scores, factors);
      }
      multiply<kV>(out_, Product::as_operand(scores, nullptr), stage);
    }
  }

  HIPATTN_DEVICE WaveQueries staged_queries() const {
    return WaveQueries(lds_ + (kStages - 1) * 2 * Tile::kBytes +
                       recomputed(first_row_) / 16 * WaveQueries::kBytes);
  }

  HIPATTN_DEVICE void begin_queries() const {
    const auto source = queries_.template source<Type>(args_.q, 0, args_.head_size).rows_from(first_row_);
    if (HIPATTN_RARELY(!source.has_whole_chunks(Size))) {
      gather_tile<kWaveSize, 2>(staged_queries(), source);
    } else {
      TileLoader<WaveQueries, kWaveSize>().begin_chunks(staged_queries(), source);
    }
  }

  HIPATTN_DEVICE Stream stream_of(int operand) const { return {args_, queries_, operand == kV}; }
  HIPATTN_DEVICE Tile tile_of(int operand, int stage) const {
    return Tile(lds_ + (2 * stage + operand) * Tile::kBytes);
  }

  // For cold paths, which are compiled once.
  template <class Visit>
  HIPATTN_DEVICE void for_both_streams(int stage, const Visit& visit) const {
    HIPATTN_NO_UNROLL
    for (int index = kK; index <= kV; ++index) {
      const int operand = recomputed(index);
      visit(stream_of(operand), tile_of(operand, stage));
    }
  }

  static HIPATTN_DEVICE bool is_fast(const FastPaths& fast_paths, int first) {
    return first <= min_of(fast_paths[kK].last_start, fast_paths[kV].last_start);
  }

  HIPATTN_DEVICE void fetch(const FastPaths& fast_paths, int stage, int first) const {
    if (HIPATTN_RARELY(!is_fast(fast_paths, first))) {
      for_both_streams(stage, [&](const Stream& stream, const Tile& tile)
                                  HIPATTN_LAMBDA { stream.begin(tile, first, hint_); });
      return;
    }
    Stream::begin_fast(fast_paths[kK], tile_of(kK, stage), first, hint_);
    Stream::begin_fast(fast_paths[kV], tile_of(kV, stage), first, hint_);
  }

  HIPATTN_DEVICE void publish(const FastPaths& fast_paths, int stage, int first) const {
    if (HIPATTN_RARELY(!is_fast(fast_paths, first))) {
      for_both_streams(
          stage, [&](const Stream& stream, const Tile& tile) HIPATTN_LAMBDA { stream.finish(tile, first); });
    }
    fence_async_proxy();
    workgroup_sync();
  }

  // Q K^T sums over the tile's columns, and P V over its keys.
  template <Operand Which, class Sums, class Left>
  HIPATTN_DEVICE void multiply(Sums& sums, const Left& left, int stage) const {
    const auto with = [&](const auto& right) HIPATTN_LAMBDA {
      Product::template start<Which == kV>(sums, left, right);
      Product::template wait<0>(sums);
    };
    if (Stream::transposes(args_, Which == kK ? args_.k : args_.v) == (Which == kV)) {
      if constexpr (Which == kK || Tile::kColumns == kKeys) with(tile_of(Which, stage).rows_from());
    } else {
      if constexpr (Which == kV || Tile::kColumns == kKeys) with(tile_of(Which, stage).columns_from());
    }
  }

  const AttentionArgs& args_;
  const Queries& queries_;
  char* lds_;
  int first_row_;
  ThroughL1 hint_;
  OnlineSoftmax<Type, Scores> softmax_;
  Accumulator<Product, 16, Size> out_{};
};

template <DType Type, KernelPath Path, int Size, int Variant>
struct HopperCompactForward : Choose<kHasWgmma, CompactForward<Type, Size>,
                                     AttentionForward<Type, Path, kAnyHeadSize, kGeneralForward>> {};

}  // namespace hipattn::kernels
