// Indexer scores. `Depth` bounds the head size, and `Variant` says how q and k are stored (tiles.h).
//
// A workgroup takes up to 32 tokens of one batch, and one tile of keys at a time. Each wavefront keeps its
// share of the keys, while the tokens that see the tile stream past, 32 heads a step.
//
//   LDS   each wavefront's keys         [slices][wave keys][step depth], unless they go straight to registers
//         two stages of q and weights   [32 heads][step depth], [32 heads]
//         each wavefront's scratch      rocWMMA alone
//         each key's offset in k        [keys]
//         each token's range of keys    [32 tokens]
//         all the tokens' weights       [tokens][heads], in scores_pipelined.h alone
#pragma once

#include "hip/arch/early_start.h"
#include "hip/indexer/general_main_loop.h"
#include "hip/indexer/head_sums.h"
#include "hip/indexer/wave_keys.h"

namespace hipattn::kernels {

template <class Traits, class Sums, class MainLoop = GeneralMainLoop<Traits>>
class ScoresKernel {
  using Keys = WaveKeys<Traits>;
  static constexpr int kKeys = Traits::kKeys;
  static constexpr int kWaveKeys = Traits::kWaveKeys;
  static constexpr int kOwned = Sums::kOwnedKeys;
  static constexpr int kWaveKeyBytes = Traits::kTiles.wave_key_bytes();
  static constexpr int kWaveScratchBytes = Traits::kTiles.wave_scratch_bytes();
  static constexpr int kScratchAt = Traits::kTiles.scratch_at();
  static constexpr int kKeyOffsetsAt = Traits::kTiles.key_offsets_at();
  static constexpr int kRangesAt = Traits::kTiles.ranges_at();

 public:
  using Args = IndexerScoresArgs;
  static constexpr int kThreads = Traits::kThreads;
  static constexpr int kWorkgroupsPerCu = Traits::kTiles.workgroups_per_cu;
  static constexpr int kLdsBytes = Traits::kTiles.lds_bytes();

  // Neighbouring workgroups share their tokens, whose q then stays in L2.
  static HIPATTN_DEVICE void run(const Args& args, unsigned workgroup, char* lds) {
    if (args.keys.is_paged()) let_next_kernel_start();
    auto index = static_cast<int>(workgroup);
    const int split = args.key_splits.take_from(index);
    int first_token = 0;
    int tokens = args.workgroup_tokens;
    if (const int past = index - args.first_tail_group; past >= 0) {
      index = args.first_tail_group + past / kTailParts;
      first_token = past % kTailParts * tokens / kTailParts;
      tokens = (past % kTailParts + 1) * tokens / kTailParts - first_token;
    }
    first_token += args.token_groups.take_from(index) * args.workgroup_tokens;
    tokens = min_of(tokens, args.rows.tokens.value - first_token);
    if (tokens > 0) ScoresKernel(args, index, first_token, tokens, lds).walk_tiles(split);
  }

 private:
  // `batch` and `first_token` count from the window's corner.
  HIPATTN_DEVICE ScoresKernel(const Args& args, int batch, int first_token, int tokens, char* lds)
      : args_(args),
        lds_(lds),
        wave_(wave_index()),
        batch_(args.rows.first_batch + batch),
        tokens_(tokens),
        out_(args.out + batch * args.out_batch_stride + first_token * args.out_token_stride),
        keys_(args, lds + wave_ * kWaveKeyBytes),
        loop_(args, batch_, args.rows.first_token + first_token, tokens_, lds) {
    if (const int token = thread_index(); token < kMaxWorkgroupTokens) {
      ranges()[token] = token < tokens_
                            ? args.visibility.of(batch_, args.rows.first_token + first_token + token)
                            : IndexRange{};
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
      const IndexRange tokens = tokens_that_see(first_key, kKeys);
      if (tokens.end != 0) {
        loop_.begin(tokens);
        if (!prefetched) keys_.begin(locate_keys(first_key));
        float scales[kOwned];
        HIPATTN_UNROLL
        for (int index = 0; index < kOwned; ++index) scales[index] = located_scales_[index];

        prefetched = Keys::kPrefetches && tile + stride < tiles &&
                     tokens_that_see((tile + stride) * kKeys, kKeys).end != 0;
        const LocatedKeys next = prefetched ? locate_keys((tile + stride) * kKeys) : LocatedKeys{};
        loop_.finish();
        keys_.finish();
        if (prefetched) keys_.begin(next);
        score_tokens(tokens, first_key + wave_ * kWaveKeys, scales);
      }
      if (args_.writes_hidden_tiles) hide_tile(tokens, first_key);
    }
  }

  // The first step is in its stage already.
  HIPATTN_DEVICE void score_tokens(IndexRange tokens, int first_key, const float (&scales)[kOwned]) {
    Sums sums(lds_ + kScratchAt + wave_ * kWaveScratchBytes);
    const int lane_key = recomputed(first_key + Sums::owned_key(0));
    const IndexRange* range = ranges() + tokens.start;
    float* out = out_ + tokens.start * args_.out_token_stride + lane_key;
    HotArgument<int64_t> out_stride = args_.out_token_stride;
    HotArgument<int> out_keys = args_.out_keys;
    HotArgument<float> scale = args_.scale;
    const auto store = [&]() HIPATTN_LAMBDA {
      const IndexRange visible = *range++;
      float doubled[kOwned];
      sums.take(doubled);
      HIPATTN_UNROLL
      for (int index = 0; index < kOwned; ++index) {
        const int owned = Sums::owned_key(index);
        const int key = lane_key + owned - Sums::owned_key(0);
        const float score = score_from<Traits::kVariant>(doubled[index], scales[index], scale);
        if (owned < kWaveKeys && key < out_keys)
          out[key - lane_key] = visible.holds(key) ? score : -kInfinity;
      }
      out += out_stride;
    };
    loop_.run(tokens, tokens_that_see(first_key, kWaveKeys), keys_, sums, store);
  }

  // From the first of the workgroup's tokens that sees any of these keys to the last.
  HIPATTN_DEVICE IndexRange tokens_that_see(int first_key, int count) const {
    const auto bits = static_cast<uint32_t>(
        lanes_where(ranges()[lane_index() % kMaxWorkgroupTokens].meets(first_key, count)));
    return bits == 0 ? IndexRange{} : IndexRange{lowest_set_bit(bits), highest_set_bit(bits) + 1};
  }

  // What the table holds for other keys means nothing.
  HIPATTN_DEVICE IndexRange readable_keys() const {
    if (!args_.keys.is_paged()) return {0, args_.visibility.keys};
    IndexRange seen{};
    HIPATTN_NO_UNROLL
    for (int token = 0; token < tokens_; ++token) seen = seen.spanning(ranges()[token]);
    return seen;
  }

  // Finds this wavefront's keys of a tile, and starts to load their scales. Keys that can't be read repeat
  // the nearest that can. If a page does not exist, no key is read, and page_check.h invalidates the
  // sequence.
  HIPATTN_DEVICE LocatedKeys locate_keys(int first_key) {
    const KeyArgs& keys = args_.keys;
    const IndexRange readable = readable_keys();
    bool lacks_page = false;
    wave_sync();  // the wavefront has read the last offsets
    HIPATTN_UNROLL
    for (int index = 0; index < kOwned; ++index) {
      const int owned = Sums::owned_key(index);
      const auto [page, slot] = keys.place_of(
          batch_, clamp_to(first_key + wave_ * kWaveKeys + owned, readable.start, readable.end - 1));
      const bool exists = keys.has_page(page);
      lacks_page |= !exists;
      if (is_packed<Traits>(args_)) {
        const KeyArgs& packed = reread(args_).keys;
        if (owned < kWaveKeys)
          key_offsets()[owned] = PackedKeyPlace::of(packed, exists ? page : 0, slot, args_.head_size);
        if (packed.is_packed) {
          located_scales_[index] = exists ? packed_scale(packed, page, slot) : 1;
          continue;
        }
      } else if (owned < kWaveKeys) {
        key_offsets()[owned] =
            has_shuffled_chunks<Traits>(args_)
                ? keys.k.offset(exists ? page : 0, 0) + shuffled_slot_offset(slot, args_.head_size)
                : keys.k.offset(exists ? page : 0, slot);
      }
      located_scales_[index] =
          exists && keys.k_scale.data != nullptr ? *keys.k_scale.address<float>(page, slot) : 1;
    }
    wave_sync();
    return {key_offsets(), any_lane(lacks_page) ? 0 : args_.head_size};
  }

  HIPATTN_DEVICE void hide_tile(IndexRange tokens, int first_key) const {
    const int end = min_of(first_key + kKeys, args_.out_keys);
    HIPATTN_NO_UNROLL
    for (int hidden = 0; hidden < tokens_ - (tokens.end - tokens.start); ++hidden) {
      float* row = out_ + (hidden < tokens.start ? hidden : hidden - tokens.start + tokens.end) *
                              args_.out_token_stride;
      HIPATTN_UNROLL
      for (int pass = 0; pass < kKeys; pass += kThreads) {
        if (const int key = first_key + pass + thread_index(); key < end) row[key] = -kInfinity;
      }
    }
  }

  HIPATTN_DEVICE IndexRange* ranges() const { return reinterpret_cast<IndexRange*>(lds_ + kRangesAt); }
  HIPATTN_DEVICE int64_t* key_offsets() const {
    return reinterpret_cast<int64_t*>(lds_ + kKeyOffsetsAt) + wave_ * kWaveKeys;
  }

  const Args& args_;
  char* lds_;
  int wave_, batch_, tokens_;
  float* out_;
  Keys keys_;
  MainLoop loop_;
  float located_scales_[kOwned] = {};
};

template <DType Type, KernelPath Path, int Depth, int Variant>
struct IndexerScores : ScoresKernel<IndexerTraits<Type, Path, Depth, Variant>,
                                    HeadSums<IndexerTraits<Type, Path, Depth, Variant>>> {};

}  // namespace hipattn::kernels
