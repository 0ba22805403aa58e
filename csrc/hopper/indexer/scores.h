// Indexer scores on Hopper. It shares indexer/scores.h's arguments and sum over heads, and has its own loop.
//
// Workgroups are persistent. One warpgroup loads (loader.h), and two compute. Those hold a tile of keys in
// registers, taking its strips of 128 alternately, while the tokens that see it stream past, 64 heads a step.
// Each product takes 16 keys from every wave of a group, and runs while the last is weighed.
//
//   LDS   a ring of slots, each [64, Depth] with its metadata: a tile's keys, then its steps, and so on
//         each producer wave's staging, where float32 is rounded
//         two barriers for each slot
#pragma once

#include "hip/indexer/scores.h"
#include "hopper/indexer/loader.h"

namespace hipattn::kernels {

template <DType Type, int Depth, int Variant>
class HopperScores {
  using Slot = IndexerSlot<Type, Depth, Variant>;
  static constexpr HopperIndexerTiles kTiles = Slot::kTiles;

  struct Strip {
    using Product = WarpgroupProduct<Type>;
    static constexpr int kWaveKeys = kStripKeys / kGroupWaves;
  };
  using Product = typename Strip::Product;
  using Totals = KeyTotals<Strip>;
  using Dots = Accumulator<Product, 16, kSlotRows>;
  using KeyBlock = typename Product::template Registers<16, Depth>;
  static constexpr int kStripBlocks = Strip::kWaveKeys / 16;
  static constexpr int kStripSlots = kStripKeys / kSlotRows;
  static_assert(Totals::kOwnedKeys == 1);

 public:
  using Args = HopperIndexerArgs;
  static constexpr int kThreads = kHopperThreads;
  static constexpr int kWorkgroupsPerCu = 1;
  static constexpr int kLdsBytes = kTiles.lds_bytes();

  static HIPATTN_DEVICE void run(const Args& args, unsigned workgroup, char* lds) {
    if (args.keys.is_paged()) let_next_kernel_start();
    const typename Slot::Slots slots(lds, lds + kTiles.barriers_at());
    specialize_warps<56>(
        [&]() HIPATTN_LAMBDA { IndexerLoader<Slot>(args, slots, lds + kTiles.staging_at()).run(workgroup); },
        [&](int wave) HIPATTN_LAMBDA { HopperScores(args, slots, wave).score_tiles(); }, slots);
  }

 private:
  HIPATTN_DEVICE HopperScores(const Args& args, const typename Slot::Slots& slots, int wave)
      : args_(args), slots_(slots), first_key_(wave * Strip::kWaveKeys) {}

  HIPATTN_DEVICE void score_tiles() {
    while (const int strips = least_in_wave(Slot(slots_.await()).metadata().strips))
      score_tile<kTiles.strips() / kConsumerGroups>(strips);
  }

  // Registers can't be indexed at run time, so each number of the group's `Own` strips has its own loop.
  template <int Own>
  HIPATTN_DEVICE void score_tile(int strips) {
    if constexpr (Own == 0) {
      pass_slots(strips * kStripSlots);
      for (bool ends = false; !ends; slots_.release())
        ends = any_lane(Slot(slots_.await()).metadata().ends_tile);
    } else if (key_at(Own - 1) >= strips * kStripKeys) {
      score_tile<Own - 1>(strips);
    } else {
      KeyBlock keys[Own * kStripBlocks];
      float scales[Own];
      take_keys(strips, keys, scales);
      score_tokens(keys, scales);
    }
  }

  template <int Own>
  HIPATTN_DEVICE void take_keys(int strips, KeyBlock (&keys)[Own * kStripBlocks], float (&scales)[Own]) {
    int passed = 0;
    HIPATTN_UNROLL
    for (int strip = 0; strip < Own; ++strip) {
      pass_slots(key_at(strip) / kSlotRows - passed);
      passed = key_at(strip) / kSlotRows + 1;
      const Slot slot(slots_.await());
      const int row = first_key_ & kSlotRows - 1;
      HIPATTN_UNROLL
      for (int block = 0; block < kStripBlocks; ++block)
        keys[strip * kStripBlocks + block] = slot.hold(row + 16 * block);
      scales[strip] = slot.metadata().factors[row + Totals::owned_key(0)];
      slots_.release();
    }
    pass_slots(strips * kStripSlots - passed);
  }

  template <int Own>
  HIPATTN_DEVICE void score_tokens(const KeyBlock (&keys)[Own * kStripBlocks], const float (&scales)[Own]) {
    float doubled[Own] = {};
    slots_.await();
    fence_async_proxy();  // the loader does this for the later steps
    HIPATTN_NO_UNROLL
    for (bool ends = false; !ends; slots_.release()) {
      const Slot slot(slots_.await());
      const SlotMetadata& metadata = slot.metadata();
      add_heads(slot, keys, doubled);
      ends = any_lane(metadata.ends_tile);
      const bool ends_token = metadata.ends_token;
      const IndexRange visible = metadata.visible;
      const int out_keys = ends_token ? metadata.out_keys : 0;
      float* out = metadata.out;
      HIPATTN_UNROLL
      for (int strip = 0; strip < Own; ++strip) {
        const int key = key_at(strip) + Totals::owned_key(0);
        const float score = score_from<Variant>(doubled[strip], scales[strip], args_.scale);
        if (key < out_keys) out[key] = visible.holds(key) ? score : -kInfinity;
        if (ends_token) doubled[strip] = 0;
      }
    }
  }

  template <int Own>
  static HIPATTN_DEVICE void add_heads(const Slot& slot, const KeyBlock (&keys)[Own * kStripBlocks],
                                       float (&doubled)[Own]) {
    const auto heads = slot.tile().rows_from();
    Dots dots[2];
    Product::template start<false>(dots[0], keys[0], heads);
    float weights[Dots::kColumnSlots];
    HIPATTN_UNROLL
    for (int c = 0; c < Dots::kColumnSlots; ++c) weights[c] = slot.metadata().factors[Dots::column(c)];
    Totals totals;
    HIPATTN_UNROLL
    for (int block = 0; block < Own * kStripBlocks; ++block) {
      Dots& due = dots[block % 2];
      if (block + 1 < Own * kStripBlocks) {
        Product::template start<false>(dots[(block + 1) % 2], keys[block + 1], heads);
        Product::template wait<1>(due);
      } else {
        Product::template wait<0>(due);
      }
      due.for_each([&](float dot, int r, int c) HIPATTN_LAMBDA {
        totals.add(block % kStripBlocks * Dots::kRowSlots + r, weights[c], dot);
      });
      if ((block + 1) % kStripBlocks != 0) continue;
      float total[1];
      totals.take(total);
      doubled[block / kStripBlocks] += total[0];
    }
  }

  HIPATTN_DEVICE void pass_slots(int count) {
    HIPATTN_NO_UNROLL
    for (; count > 0; --count, slots_.release()) slots_.await();
  }

  // The wave's first key in one of its group's strips.
  HIPATTN_DEVICE int key_at(int strip) const { return first_key_ + strip * kConsumerGroups * kStripKeys; }

  const Args& args_;
  typename Slot::Slots slots_;
  int first_key_;
};

template <DType Type, KernelPath Path, int Depth, int Variant>
struct HopperIndexerScores
    : Choose<kHasWgmma, HopperScores<Type, Depth, Variant>, IndexerScores<Type, Path, Depth, Variant>> {
  using Args = HopperIndexerArgs;
};

}  // namespace hipattn::kernels
