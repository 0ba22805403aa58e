// Sorts a head's tiles of queries, or of keys, by the work that the masks leave them, so that the heaviest
// start first. Type, size and variant mean nothing to it.
//
// A workgroup takes one head, and samples the masks along the middle row of each tile. No result
// depends on the order.
//
//   LDS    a count for each tile
#pragma once

#include "hip/arch/hints.h"
#include "hip/attention/mask_map_args.h"
#include "hip/attention/sequence.h"

namespace hipattn::kernels {

template <DType, KernelPath, int, int>
class AttentionTileOrder {
  static constexpr int kSamples = 32;

 public:
  using Args = TileOrderArgs;
  static constexpr int kThreads = kOrderThreads;
  static constexpr int kWorkgroupsPerCu = 1;
  static constexpr int kLdsBytes = kMostOrderedTiles * sizeof(int);

  static HIPATTN_DEVICE void run(const Args& args, unsigned workgroup, char* lds) {
    auto* counts = reinterpret_cast<int*>(lds);
    auto batch = static_cast<int>(workgroup);
    const int head = args.heads.take_from(batch) * args.inputs.group.value;
    for (int tile = thread_index(); tile < args.tiles; tile += kThreads) counts[tile] = 0;
    workgroup_sync();
    const Sequence sequence = sequence_at(args.inputs, batch);
    for (int item = thread_index(); item < args.tiles * kSamples; item += kThreads) {
      const int tile = item / kSamples;
      if (is_shown(args, sequence, head, tile, item % kSamples)) count_atomically(&counts[tile]);
    }
    workgroup_sync();
    for (int tile = thread_index(); tile < args.tiles; tile += kThreads) {
      // Ties keep the order that suits a causal mask.
      const int count = counts[tile];
      int rank = 0;
      for (int other = 0; other < args.tiles; ++other) {
        const bool wins_tie = args.owns_keys ? other < tile : other > tile;
        rank += counts[other] + (wins_tie ? 1 : 0) > count ? 1 : 0;
      }
      args.order[int64_t{workgroup} * args.tiles + rank] = tile;
    }
  }

 private:
  static HIPATTN_DEVICE bool is_shown(const Args& args, const Sequence& sequence, int head, int tile,
                                      int sample) {
    const AttentionArgs& inputs = args.inputs;
    const int queries = inputs.batch.query_capacity, keys = inputs.batch.key_capacity;
    const int middle = tile * args.tile_rows + args.tile_rows / 2;
    const int step = ceil_div(args.owns_keys ? queries : keys, kSamples);
    const int other = sample * step + step / 2;
    const int query = min_of(args.owns_keys ? other : inputs.group.quotient(middle), queries - 1);
    const int key = min_of(args.owns_keys ? middle : other, keys - 1);
    const auto byte_in = [&](const BlockView& view) HIPATTN_LAMBDA {
      return view.data == nullptr ? kShowsKeys : whole_word(view.holding(sequence.index, head, query, key));
    };
    const uint32_t mapped = byte_in(inputs.mask_map), block = byte_in(inputs.block_mask);
    return (mapped & kShowsKeys) != 0 && block != 0 &&
           keys_seen_by(inputs, sequence, query, query).contains(key);
  }
};

}  // namespace hipattn::kernels
