// The forward's main loop with whole tiles of K and V in LDS.
//
// A workgroup takes `rows` packed query rows, one split of the keys and `values` columns of V
// (forward_tiles.h). Each wavefront owns `wave_rows` of the rows, and keeps their output and softmax in
// registers.
//
//   LDS    Q [rows, depth]      unless the family keeps it in registers
//          K [keys, depth]
//          V [keys, values]     transposed where the family needs that
//          P [rows, keys]       on the scalar path only
//          each wavefront's MaskTile     in the score-mod variant, where the family needs that
//          KeyOffsets                    in the paged variants
//
// V loads while Q K^T is computed, and the next K while P V is, or along with V (kFetchesBoth). So one stage
// is enough. With two, the V that loads is the next one as well, and one barrier serves a step. Tiles that
// every row sees whole take a main loop without masks or bounds. In float32 and on the scalar path, heads
// wider than `depth` pass through in slices.
#pragma once

#include "hip/attention/forward_rows.h"
#include "hip/attention/forward_tiles.h"
#include "hip/attention/hidden_keys.h"
#include "hip/attention/key_rows.h"
#include "hip/attention/tile_range.h"
#include "hip/tile/placed_afresh.h"
#include "hip/tile/resident_operand.h"

namespace hipattn::kernels {

template <DType Type, KernelPath Path, int Size, int Variant>
class TiledForward {
  using Product = TileProduct<Type, Path>;
  static constexpr ForwardTiles kTiles = forward_tiles({kFamily, Path, Type}, Size, Variant);
  static constexpr int kThreads = kTiles.threads();
  static constexpr int kWaveRows = kTiles.wave_rows;
  static constexpr int kKeys = kTiles.keys;
  static constexpr int kDepth = kTiles.depth;
  static constexpr int kValues = kTiles.values;
  static constexpr int kKeyTile = kTiles.key_tile();
  static constexpr int kValueTile = kTiles.value_tile();
  static constexpr int kStageBytes = kTiles.stage_bytes();
  static constexpr int kScratch = kTiles.scratch();
  static constexpr int kMaskTiles = kTiles.mask_tiles();
  static constexpr bool kGeneral = Variant == kGeneralForward;
  static constexpr bool kIsResident = Variant == kScoreModForward;
  // CDNA's plain calls have a pipeline, which `tune` weighs against this loop at its simplest. At the
  // smallest head size, the softmax is most of any loop's work.
  static constexpr bool kLazy =
      Product::kKind.is_matrix() && Type != DType::f32 && (Size == 32 || (!kGeneral && !is_cdna(kFamily)));
  static constexpr int kTailKeys = kTiles.tail_keys;
  static constexpr bool kDoubleBuffered = kTiles.stages == 2;
  static constexpr bool kInSlices = kDepth < Size;
  // A second form of the step would only slow the build, where it loads as the first does or no plan picks
  // it.
  static constexpr bool kHasInteriorLoop =
      !kInSlices && (Path == KernelPath::matrix || !has_matrix_product(kFamily, Type));
  // Decode waits on memory, and CDNA has the registers to keep V and the next K in flight together.
  static constexpr bool kFetchesBoth =
      is_cdna(kFamily) && Product::kKind.is_matrix() && kGeneral && !kInSlices;

  static_assert(!is_paged_variant(Variant) || !kDoubleBuffered);

  using Queries = QueryTile<kTiles.rows()>;
  using Rows = KeyRows<Product, Size, Variant, kKeys>;
  using Scores = Accumulator<Product, kWaveRows, kKeys>;
  using KeysTile = LdsTile<Product, kKeys, kDepth, Sum::over_columns>;
  using ValuesTile = LdsTile<Product, kKeys, kValues, Sum::over_rows>;
  template <class Tile>
  using Loader = typename Rows::template Loader<Tile, kThreads, kTiles.prefetches_unaligned>;

 public:
  HIPATTN_DEVICE TiledForward(const AttentionArgs& args, const Queries& queries, int first_value, char* lds)
      : args_(args),
        queries_(queries),
        lds_(lds),
        first_value_(first_value),
        kv_(args, queries.sequence().keys, queries.key_head(), first_value, lds + kMaskTiles),
        q_(lds),
        rows_(args, queries, wave_index() * kWaveRows, lds + kMaskTiles) {}

  HIPATTN_DEVICE void invalidate() { rows_.invalidate(); }
  HIPATTN_DEVICE void store(const ForwardArgs& args, const Split& split) {
    rows_.store(args, first_value_, split);
  }

  // The first `whole_keys` load in whole chunks.
  HIPATTN_DEVICE void attend(const TileRange<kKeys>& tiles, int whole_keys) {
    bool is_first = true;
    whole_keys_ = whole_keys;
    const Range own{rows_.first_row(), rows_.first_row() + kWaveRows};
    map_.for_each_run(args_, queries_, own, 0, tiles, [&](const TileRange<kKeys>& run) HIPATTN_LAMBDA {
      if (!is_first && !kIsResident) workgroup_sync();
      attend_to_run(run, is_first);
      is_first = false;
    });
  }

 private:
  HIPATTN_DEVICE void attend_to_run(const TileRange<kKeys>& tiles, bool is_first) {
    kv_.open(tiles.first());
    if constexpr (kIsResident) rows_.mods().fetch(tiles.first(), map_.at(tiles.first()));
    if (!kInSlices && (!kIsResident || tiles.first() != after_run_)) {
      stage_ = 0;
      load_slice(tiles.first(), 0, is_first);
    }
    const auto take_step = [&](auto form, int first_key, bool is_last)
                               HIPATTN_LAMBDA { step<decltype(form)>(first_key, is_last); };
    if constexpr (kIsResident) {
      const int last = tiles.end() - kKeys;
      after_run_ = map_.next_run(tiles, last);
      if (after_run_ + kKeys > whole_keys_) after_run_ = last;
      map_.for_each_tile(tiles, whole_keys_, take_step, [&](int first_key, TileFlags flags) HIPATTN_LAMBDA {
        rows_.mods().fetch(first_key, flags);
      });
    } else {
      for_each_plain_or_edge<kHasInteriorLoop>(tiles, take_step);
    }
    if constexpr (kTailKeys > 0) {
      const int first_key = tiles.end() - kKeys;
      if (is_tail(first_key) && rows_.template sees_any<false>(first_key, kKeys, map_.at(first_key)))
        attend_to_tail(first_key);
    }
  }

  HIPATTN_DEVICE int next_stage() const { return kDoubleBuffered ? kStageBytes - stage_ : 0; }
  HIPATTN_DEVICE KeysTile key_tile(int stage) const { return KeysTile(lds_ + kKeyTile + stage); }
  HIPATTN_DEVICE ValuesTile value_tile(int stage) const { return ValuesTile(lds_ + kValueTile + stage); }

  HIPATTN_DEVICE bool is_tail(int first_key) const {
    return kTailKeys > 0 && queries_.sequence().keys.length - first_key <= kTailKeys;
  }

  // The last step has only loaded them.
  HIPATTN_DEVICE void attend_to_tail(int first_key) {
    Accumulator<Product, kWaveRows, kTailKeys> scores{};
    Product::multiply(scores, q_.operand(), key_tile(stage_).rows_from());
    rows_.template modify_scores<false>(scores, first_key, map_.at(first_key));
    rows_.template weigh<false>(scores, scores, first_key, map_.at(first_key));
    Product::multiply(rows_.out(), Product::as_operand(scores, nullptr),
                      value_tile(stage_).template columns_from<kTailKeys>());
  }

  HIPATTN_DEVICE void load_slice(int first_key, int first_column, bool loads_queries = true) {
    Loader<KeysTile> key_loader;
    Loader<ValuesTile> value_loader;
    key_loader.begin(key_tile(0), kv_.keys.source(first_key, first_column));
    if (loads_queries) q_.begin(queries_.template source<Type>(args_.q, first_column, args_.head_size));
    if constexpr (kDoubleBuffered) value_loader.begin(value_tile(0), kv_.values.source(first_key));
    key_loader.finish(key_tile(0));
    if constexpr (kDoubleBuffered) value_loader.finish(value_tile(0));
    if (loads_queries) q_.finish();
    workgroup_sync();
  }

  template <class Form, bool Interior = Form::kValue>
  HIPATTN_DEVICE void step(int first_key, bool is_last) {
    const StepFlags tiles = map_.template of_step<Form>(first_key, is_last);
    const TileFlags flags = tiles.own;
    const int next_key = kIsResident && is_last ? after_run_ : first_key + kKeys;
    if constexpr (kIsResident) is_last = false;
    const bool computes =
        rows_.template sees_any<Interior>(first_key, kKeys, flags) && (Interior || !is_tail(first_key));
    kv_.advance(first_key);
    Loader<ValuesTile> value_loader;
    Loader<KeysTile> key_loader;
    if constexpr (kFetchesBoth) {
      fetch_both<Interior>(value_loader, key_loader, first_key, is_last);
    } else if (!kDoubleBuffered || !is_last) {
      begin_load<Interior>(kv_.values, value_loader, value_tile(next_stage()),
                           kDoubleBuffered ? next_key : first_key);
    }
    Scores scores{};
    if constexpr (kInSlices) {
      HIPATTN_NO_UNROLL
      for (int column = 0; column < args_.head_size; column += kDepth) {
        if (column > 0) workgroup_sync();
        load_slice(first_key, column);
        if (computes) Product::multiply(scores, q_.operand(), key_tile(stage_).rows_from());
      }
    } else if (computes) {
      Product::multiply(scores, q_.operand(), key_tile(stage_).rows_from());
    } else {
      // Or every wavefront would zero them, just ahead of a product that starts from zero anyway.
      scores.for_each([](float& score, int, int) HIPATTN_LAMBDA { score = any_value(); });
    }
    if constexpr (kDoubleBuffered) {
      value_loader.store(value_tile(next_stage()));
    } else {
      value_loader.finish(value_tile(next_stage()));
      workgroup_sync();
    }
    if constexpr (Form::kModifies && takes_masks(Variant)) {
      const AttentionArgs& args = reread(args_);
      if (kIsResident ? flags.has(kHides) : may_hold_hidden_keys(args, queries_, first_key, flags))
        clear_hidden_keys<kThreads>(args, queries_, value_tile(stage_), first_key);
    }

    // RDNA can't hold the next K in registers beside a mask's loads, and the next MaskTile should start soon.
    constexpr bool kMasksFirst = (!Interior && is_rdna(kFamily)) || kIsResident;
    if constexpr (kMasksFirst) {
      if (computes) rows_.template modify_scores<Interior>(scores, first_key, flags);
    }
    if constexpr (kIsResident) rows_.mods().fetch(first_key + kKeys, tiles.next);
    const bool prefetches = !kInSlices && !is_last;
    if constexpr (kFetchesBoth) {
      if (prefetches) key_loader.copy_unfetched(key_tile(next_stage()), kv_.keys.source(first_key + kKeys));
    } else if (prefetches) {
      begin_load<Interior>(kv_.keys, key_loader, key_tile(next_stage()), next_key);
    }
    if (computes) {
      if constexpr (!kMasksFirst) rows_.template modify_scores<Interior>(scores, first_key, flags);
      rows_.template weigh<Interior>(scores, scores, first_key, flags);
      Product::multiply(rows_.out(), Product::as_operand(scores, lds_ + kScratch),
                        value_tile(stage_).columns_from());
    }
    if (prefetches) key_loader.finish(key_tile(next_stage()));
    if (!is_last) workgroup_sync();
    if (!is_last) stage_ = next_stage();
  }

  // Under several rules at once no tile is interior, but most can load as if it were.
  template <bool Interior, class Tokens, class TileLoader, class Tile>
  HIPATTN_DEVICE void begin_load(const Tokens& tokens, TileLoader& loader, const Tile& tile,
                                 int first_key) const {
    if (Interior || (kIsResident && first_key + kKeys <= whole_keys_)) {
      tokens.template begin_load<true>(loader, tile, first_key);
    } else if constexpr (!Interior) {
      tokens.template begin_load<false>(loader, tile, first_key);
    }
  }

  template <bool Interior, class ValueLoader, class KeyLoader>
  HIPATTN_DEVICE void fetch_both(ValueLoader& value_loader, KeyLoader& key_loader, int first_key,
                                 bool is_last) const {
    if constexpr (Interior) {
      kv_.values.template begin_load<true>(value_loader, value_tile(next_stage()), first_key);
      kv_.keys.template begin_load<true>(key_loader, key_tile(next_stage()), first_key + kKeys);
    } else {
      const auto values = kv_.values.source(first_key);
      auto keys = kv_.keys.source(first_key + kKeys);
      if (is_last) keys.rows = 0;
      value_loader.locate(values);
      key_loader.locate(keys);
      value_loader.copy_unfetched(value_tile(next_stage()), values);
      value_loader.fetch(value_tile(next_stage()), values);
      key_loader.fetch(key_tile(next_stage()), keys);
    }
  }

  const AttentionArgs& args_;
  const Queries& queries_;
  char* lds_;
  int first_value_;
  Rows kv_;
  ResidentOperand<Product, kTiles.waves, kWaveRows, kDepth, kTiles.prefetches_unaligned> q_;
  int whole_keys_ = 0;
  // What the score-mod variant loads in a run's last step: the next run's first tile, or else its own again.
  int after_run_ = -1;
  int stage_ = 0;  // the offset of the stage that a step reads
  ForwardRows<Product, Queries, Scores, PlacedAfresh<Accumulator<Product, kWaveRows, kValues>, kIsResident>,
              Variant, Rows::kMayBeFp8, kLazy>
      rows_;
  Choose<takes_masks(Variant), TileMap<kKeys, kIsResident>, NoTileMap<kKeys>> map_;
};

}  // namespace hipattn::kernels
