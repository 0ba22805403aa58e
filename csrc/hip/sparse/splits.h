// Which split of which list a piece of the forward pass is.
#pragma once

#include "hip/sparse/key_entries.h"

namespace hipattn::kernels {

struct ListSplit {
  int list;          // counts through the batch
  int index, count;  // a count of 0 is a piece with no work
};

// With a block table. A sequence gets a split for each share of all the keys that it has, so the splits
// follow a replayed graph's lengths. Every wavefront works that out for itself, which takes less time than a
// launch.
HIPATTN_DEVICE ListSplit split_by_lengths(const SparseForwardArgs& args, int piece) {
  const KeyListArgs& list = args.inputs.lists[0];
  const int batch = args.inputs.batch;
  const auto keys_of = [&](int sequence) HIPATTN_LAMBDA {
    return sequence < batch ? static_cast<float>(clamp_to(given_length(list, sequence, 0), 0, list.count))
                            : 0;
  };
  float keys = 0;
  HIPATTN_NO_UNROLL
  for (int first = 0; first < batch; first += kWaveSize) keys += keys_of(first + lane_index());
  keys = reduce_lanes<1, kWaveSize>(keys, Plus{});
  const float share = larger(keys / static_cast<float>(args.shares), static_cast<float>(args.fewest_keys));

  int earlier = 0;
  HIPATTN_NO_UNROLL
  for (int first = 0; first < batch; first += kWaveSize) {
    // A little over a whole number of shares is not worth another piece. So all come to under shares + batch.
    const auto shares = static_cast<int>(fused_multiply_add(keys_of(first + lane_index()), 1 / share, 0.75F));
    const int count = first + lane_index() < batch ? clamp_to(shares, 1, args.splits.value) : 0;
    int end = count;
    HIPATTN_UNROLL
    for (int distance = 1; distance < kWaveSize; distance *= 2) {
      const auto before = static_cast<int>(shuffle(end, max_of(lane_index() - distance, 0)));
      end += lane_index() >= distance ? before : 0;
    }
    const uint64_t lanes = lanes_where(piece < earlier + end);
    if (lanes != 0) {
      const unsigned lane = lowest_lane(lanes);
      return {first + static_cast<int>(lane),
              piece - earlier - static_cast<int>(broadcast(end - count, lane)),
              static_cast<int>(broadcast(count, lane))};
    }
    earlier += static_cast<int>(broadcast(end, kWaveSize - 1));
  }
  return {0, 0, 0};
}

// The whole wavefront must call it.
HIPATTN_DEVICE ListSplit split_of(const SparseForwardArgs& args, int piece) {
  if (piece >= args.inputs.pieces) return {0, 0, 0};
  if (args.sequence_pieces != nullptr) return split_by_lengths(args, piece);
  const int index = args.splits.take_from(piece);
  return {piece, index, args.splits.value};
}

}  // namespace hipattn::kernels
