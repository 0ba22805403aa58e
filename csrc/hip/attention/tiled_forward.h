// The forward's main loop with one tile each of K and V in LDS.
//
// A workgroup takes `rows` packed query rows, one split of the keys and `values` columns of V
// (forward_tiles.h). Each wave owns `wave_rows` of the rows, and keeps their output and softmax in registers.
//
//   LDS    Q [rows, depth]      unless the family keeps it in registers
//          K [keys, depth]
//          V [keys, values]     transposed where the family needs that
//          P [rows, keys]       on the scalar path only
//          dropout's keep bits
//
// V loads while Q K^T is computed, and the next K while P V is, or along with V (kFetchesBoth). So one copy
// of each is enough. Tiles that every row sees whole take an inner loop without masks or bounds. In float32
// and on the scalar path, heads wider than `depth` pass through in pieces.
#pragma once

#include "hip/attention/forward_rows.h"
#include "hip/attention/forward_tiles.h"
#include "hip/attention/hidden_keys.h"
#include "hip/attention/tile_range.h"
#include "hip/attention/token_rows.h"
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
  static constexpr int kScratch = kTiles.scratch();
  static constexpr int kKeepBits = kTiles.keep_bits();
  static constexpr bool kGeneral = Variant == kGeneralForward;
  // CDNA has a pipeline for such calls, and `tune` weighs that against this loop at its plainest.
  static constexpr bool kLazy = Variant == kPlainForward && !is_cdna(kFamily);
  static constexpr bool kInPieces = kDepth < Size;
  // Decode waits on memory, and CDNA has the registers to keep V and the next K in flight together.
  static constexpr bool kFetchesBoth =
      is_cdna(kFamily) && Product::kKind.is_matrix() && kGeneral && !kInPieces;

  using Queries = QueryTile<kTiles.rows()>;
  using Scores = Accumulator<Product, kWaveRows, kKeys>;
  using KeysTile = LdsTile<Product, kKeys, kDepth, Sum::over_columns>;
  using ValuesTile = LdsTile<Product, kKeys, kValues, Sum::over_rows>;

 public:
  HIPATTN_DEVICE TiledForward(const AttentionArgs& args, const Queries& queries, int first_value, char* lds)
      : args_(args),
        queries_(queries),
        lds_(lds),
        first_value_(first_value),
        keys_(args.batch, args.k, queries.sequence().keys, queries.key_head(), 0, args.head_size),
        values_(args.batch, args.v, queries.sequence().keys, queries.key_head(), first_value,
                args.value_size),
        q_(lds),
        key_tile_(lds + kKeyTile),
        value_tile_(lds + kValueTile),
        rows_(args, queries, wave_index() * kWaveRows) {}

  HIPATTN_DEVICE void invalidate() { rows_.invalidate(); }
  HIPATTN_DEVICE void store(const ForwardArgs& args, int split) { rows_.store(args, first_value_, split); }

  HIPATTN_DEVICE void attend(const TileRange<kKeys>& walk) {
    if constexpr (!kInPieces) load_piece(walk.first(), 0);
    if constexpr (kTiles.kind.lacks_matrix_units()) {
      walk.for_each_tile_as_edge([&](int first_key) HIPATTN_LAMBDA { step<false>(first_key, false); });
    } else {
      walk.for_each_tile([&](auto interior, int first_key, bool is_last)
                             HIPATTN_LAMBDA { step<decltype(interior)::kValue>(first_key, is_last); });
    }
  }

 private:
  HIPATTN_DEVICE void load_piece(int first_key, int first_column) {
    TileLoader<KeysTile, kThreads> loader;
    loader.begin(key_tile_, keys_.source(first_key, first_column));
    q_.begin(queries_.template source<Type>(args_.q, first_column, args_.head_size));
    loader.finish(key_tile_);
    q_.finish();
    workgroup_sync();
  }

  template <bool Interior>
  HIPATTN_DEVICE void step(int first_key, bool is_last) {
    const bool computes = rows_.template sees_any<Interior>(first_key, kKeys);
    TileLoader<ValuesTile, kThreads> value_loader;
    TileLoader<KeysTile, kThreads> key_loader;
    if constexpr (kFetchesBoth) {
      fetch_both<Interior>(value_loader, key_loader, first_key, is_last);
    } else {
      values_.template begin_load<Interior>(value_loader, value_tile_, first_key);
    }
    Scores scores{};
    if constexpr (kInPieces) {
      HIPATTN_NO_UNROLL
      for (int column = 0; column < args_.head_size; column += kDepth) {
        if (column > 0) workgroup_sync();
        load_piece(first_key, column);
        if (computes) Product::multiply(scores, q_.operand(), key_tile_.rows_from());
      }
    } else if (computes) {
      Product::multiply(scores, q_.operand(), key_tile_.rows_from());
    }
    value_loader.finish(value_tile_);
    workgroup_sync();
    if constexpr (!Interior && kGeneral) {
      const AttentionArgs& args = reread(args_);
      if (may_hold_hidden_keys(args, queries_, first_key))
        clear_hidden_keys<kThreads>(args, queries_, value_tile_, first_key);
    }

    // RDNA can't hold the next K in registers beside a mask's loads.
    constexpr bool kRulesFirst = !Interior && is_rdna(kFamily);
    if constexpr (kRulesFirst) {
      if (computes) rows_.modify_scores(scores, first_key);
    }
    const bool prefetches = !kInPieces && !is_last;
    if constexpr (kFetchesBoth) {
      if (prefetches) key_loader.copy_unfetched(key_tile_, keys_.source(first_key + kKeys));
    } else if (prefetches) {
      keys_.template begin_load<Interior>(key_loader, key_tile_, first_key + kKeys);
    }
    if (computes) {
      if constexpr (!Interior && !kRulesFirst) rows_.modify_scores(scores, first_key);
      if constexpr (kLazy) {
        rows_.weigh_lazily(scores);
      } else {
        rows_.template weigh<Interior>(scores, scores, first_key, lds_ + kKeepBits);
      }
      Product::multiply(rows_.out(), Product::as_operand(scores, lds_ + kScratch),
                        value_tile_.columns_from());
    }
    if (prefetches) key_loader.finish(key_tile_);
    if (!is_last) workgroup_sync();
  }

  template <bool Interior, class ValueLoader, class KeyLoader>
  HIPATTN_DEVICE void fetch_both(ValueLoader& value_loader, KeyLoader& key_loader, int first_key,
                                 bool is_last) const {
    if constexpr (Interior) {
      values_.template begin_load<true>(value_loader, value_tile_, first_key);
      keys_.template begin_load<true>(key_loader, key_tile_, first_key + kKeys);
    } else {
      const auto values = values_.source(first_key);
      auto keys = keys_.source(first_key + kKeys);
      if (is_last) keys.rows = 0;
      value_loader.locate(values);
      key_loader.locate(keys);
      value_loader.copy_unfetched(value_tile_, values);
      value_loader.fetch(value_tile_, values);
      key_loader.fetch(key_tile_, keys);
    }
  }

  const AttentionArgs& args_;
  const Queries& queries_;
  char* lds_;
  int first_value_;
  TokenRows<Type, kGeneral> keys_, values_;
  ResidentOperand<Product, kTiles.waves, kWaveRows, kDepth> q_;
  KeysTile key_tile_;
  ValuesTile value_tile_;
  ForwardRows<Product, Queries, Scores, Accumulator<Product, kWaveRows, kValues>, kGeneral, kLazy> rows_;
};

}  // namespace hipattn::kernels
