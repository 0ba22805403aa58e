// Indexer scores. `Depth` bounds the head size, and `Variant` says how q and k are stored (tiles.h).
//
// A block takes up to 32 tokens of one batch, and one tile of keys at a time. Each wave keeps its share of
// the keys, while the tokens that see the tile stream past, 32 heads a step.
//
//   LDS   each wave's keys              [slices][wave keys][step depth], unless they go straight to registers
//         two stages of q and weights   [32 heads][step depth], [32 heads]
//         each wave's scratch           rocWMMA alone
//         each key's offset in k        [keys]
//         each token's range of keys    [32 tokens]
//         all the tokens' weights       [tokens][heads], in scores_pipelined.h alone
#pragma once

#include "hip/arch/early_start.h"
#include "hip/indexer/general_main_loop.h"
#include "hip/indexer/head_sums.h"
#include "hip/indexer/wave_keys.h"

namespace hipattn::kernels {

template <class Shape, class Sums, class TokenLoop = PlainTokenLoop<Shape>>
class ScoreBlock {
  using Keys = WaveKeys<Shape>;
  static constexpr int kKeys = Shape::kKeys;
  static constexpr int kWaveKeys = Shape::kWaveKeys;
  static constexpr int kOwned = Sums::kOwnedKeys;
  static constexpr int kWaveKeyBytes = Shape::kTiles.wave_key_bytes();
  static constexpr int kWaveScratchBytes = Shape::kTiles.wave_scratch_bytes();
  static constexpr int kScratchAt = Shape::kTiles.scratch_at();
  static constexpr int kKeyOffsetsAt = Shape::kTiles.key_offsets_at();
  static constexpr int kRangesAt = Shape::kTiles.ranges_at();

 public:
  using Args = IndexerScoresArgs;
  static constexpr int kThreads = Shape::kThreads;
  static constexpr int kWorkgroupsPerCu = Shape::kTiles.blocks_per_unit;
  static constexpr int kLdsBytes = Shape::kTiles.lds_bytes();

  // Neighbouring blocks share their tokens, whose q then stays in L2.
  static HIPATTN_DEVICE void run(const Args& args, unsigned block, char* lds) {
    if (args.keys.is_paged()) let_next_kernel_start();
    auto index = static_cast<int>(block);
    const int split = args.key_splits.take_from(index);
    int first_token = 0;
    int tokens = args.block_tokens;
    if (const int past = index - args.first_tail_group; past >= 0) {
      index = args.first_tail_group + past / kTailParts;
      first_token = past % kTailParts * tokens / kTailParts;
      tokens = (past % kTailParts + 1) * tokens / kTailParts - first_token;
    }
    first_token += args.token_groups.take_from(index) * args.block_tokens;
    tokens = min_of(tokens, args.rows.tokens.value - first_token);
    if (tokens > 0) ScoreBlock(args, index, first_token, tokens, lds).walk_tiles(split);
  }

 private:
  // `batch` and `first_token` count from the window's corner.
  HIPATTN_DEVICE ScoreBlock(const Args& args, int batch, int first_token, int tokens, char* lds)
      : args_(args),
        lds_(lds),
        wave_(wave_index()),
        batch_(args.rows.first_batch + batch),
        tokens_(tokens),
        out_(args.out + batch * args.out_batch_stride + first_token * args.out_token_stride),
        keys_(args, lds + wave_ * kWaveKeyBytes),
        loop_(args, batch_, args.rows.first_token + first_token, tokens_, lds) {
    if (const int token = thread_index(); token < kMaxBlockTokens) {
      ranges()[token] = token < tokens_
                            ? args.visibility.of(batch_, args.rows.first_token + first_token + token)
                            : KeyRange{};
    }
    workgroup_sync();
  }

  HIPATTN_DEVICE void walk_tiles(int split) {
    const int tiles = ceil_div(args_.out_keys, kKeys);
    const int stride = args_.key_splits.value;
    bool prefetched = false;
    HIPATTN_NO_UNROLL
    for (int tile = split; tile < tiles; tile += stride) {
      const int first_key = tile * kKeys;
      const TokenSpan seers = tokens_that_see(first_key, kKeys);
      if (seers.end != 0) {
        loop_.begin(seers);
        if (!prefetched) keys_.begin(locate_keys(first_key));
        float scales[kOwned];
        HIPATTN_UNROLL
        for (int index = 0; index < kOwned; ++index) scales[index] = located_scales_[index];

        prefetched = Keys::kPrefetches && tile + stride < tiles &&
                     tokens_that_see((tile + stride) * kKeys, kKeys).end != 0;
        const LocatedKeys next = prefetched ? locate_keys((tile + stride) * kKeys) : LocatedKeys{};
        loop_.publish();
        keys_.finish();
        if (prefetched) keys_.begin(next);
        score_tokens(seers, first_key + wave_ * kWaveKeys, scales);
      }
      if (args_.writes_hidden_tiles) hide_tile(seers, first_key);
    }
  }

  // The first step is in its stage already.
  HIPATTN_DEVICE void score_tokens(TokenSpan seers, int first_key, const float (&scales)[kOwned]) {
    Sums sums(lds_ + kScratchAt + wave_ * kWaveScratchBytes);
    const int lane_key = recomputed(first_key + Sums::owned_key(0));
    const KeyRange* range = ranges() + seers.start;
    float* out = out_ + seers.start * args_.out_token_stride + lane_key;
    HotArgument<int64_t> out_stride = args_.out_token_stride;
    HotArgument<int> out_keys = args_.out_keys;
    HotArgument<float> scale = args_.scale;
    const auto store = [&]() HIPATTN_LAMBDA {
      const KeyRange visible = *range++;
      float doubled[kOwned];
      sums.take(doubled);
      HIPATTN_UNROLL
      for (int index = 0; index < kOwned; ++index) {
        const int owned = Sums::owned_key(index);
        const int key = lane_key + owned - Sums::owned_key(0);
        const float score = score_from<Shape::kVariant>(doubled[index], scales[index], scale);
        if (owned < kWaveKeys && key < out_keys)
          out[key - lane_key] = visible.holds(key) ? score : -kInfinity;
      }
      out += out_stride;
    };
    loop_.run(seers, tokens_that_see(first_key, kWaveKeys), keys_, sums, store);
  }

  // From the first of the workgroup's tokens that sees any of these keys to the last.
  HIPATTN_DEVICE TokenSpan tokens_that_see(int first_key, int count) const {
    const auto bits =
        static_cast<uint32_t>(lanes_where(ranges()[lane_index() % kMaxBlockTokens].meets(first_key, count)));
    return bits == 0 ? TokenSpan{} : TokenSpan{lowest_set_bit(bits), highest_set_bit(bits) + 1};
  }

  // What the table holds for other keys means nothing.
  HIPATTN_DEVICE KeyRange readable_keys() const {
    if (!args_.keys.is_paged()) return {0, args_.visibility.keys};
    KeyRange seen{};
    HIPATTN_NO_UNROLL
    for (int token = 0; token < tokens_; ++token) seen = seen.spanning(ranges()[token]);
    return seen;
  }

  // Finds this wave's keys of a tile, and starts to load their scales. Keys that can't be read repeat the
  // nearest that can. If a page does not exist, no key is read, and page_check.h voids the sequence.
  HIPATTN_DEVICE LocatedKeys locate_keys(int first_key) {
    const KeyArgs& keys = args_.keys;
    const KeyRange readable = readable_keys();
    bool lacks_page = false;
    wave_sync();  // the wave has read the last offsets
    HIPATTN_UNROLL
    for (int index = 0; index < kOwned; ++index) {
      const int owned = Sums::owned_key(index);
      const auto [page, slot] = keys.place_of(
          batch_, clamp_to(first_key + wave_ * kWaveKeys + owned, readable.start, readable.end - 1));
      const bool exists = keys.has_page(page);
      lacks_page |= !exists;
      if (owned < kWaveKeys) key_offsets()[owned] = keys.k.offset(exists ? page : 0, slot);
      located_scales_[index] =
          exists && keys.k_scale.data != nullptr ? *keys.k_scale.address<float>(page, slot) : 1;
    }
    wave_sync();
    return {key_offsets(), any_lane(lacks_page) ? 0 : args_.head_size};
  }

  HIPATTN_DEVICE void hide_tile(TokenSpan seers, int first_key) const {
    const int end = min_of(first_key + kKeys, args_.out_keys);
    HIPATTN_NO_UNROLL
    for (int blind = 0; blind < tokens_ - (seers.end - seers.start); ++blind) {
      float* row =
          out_ + (blind < seers.start ? blind : blind - seers.start + seers.end) * args_.out_token_stride;
      HIPATTN_UNROLL
      for (int pass = 0; pass < kKeys; pass += kThreads) {
        if (const int key = first_key + pass + thread_index(); key < end) row[key] = -kInfinity;
      }
    }
  }

  HIPATTN_DEVICE KeyRange* ranges() const { return reinterpret_cast<KeyRange*>(lds_ + kRangesAt); }
  HIPATTN_DEVICE int64_t* key_offsets() const {
    return reinterpret_cast<int64_t*>(lds_ + kKeyOffsetsAt) + wave_ * kWaveKeys;
  }

  const Args& args_;
  char* lds_;
  int wave_, batch_, tokens_;
  float* out_;
  Keys keys_;
  TokenLoop loop_;
  float located_scales_[kOwned] = {};
};

template <DType Type, KernelPath Path, int Depth, int Variant>
struct IndexerScores : ScoreBlock<IndexerShape<Type, Path, Depth, Variant>,
                                  HeadSums<IndexerShape<Type, Path, Depth, Variant>>> {};

}  // namespace hipattn::kernels
