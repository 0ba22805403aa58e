// attention/hidden_keys.h for the groups that compute. Each clears the whole tile, since they don't run in
// step.
#pragma once

#include "hip/attention/hidden_keys.h"
#include "hopper/common/ring.h"

namespace hipattn::kernels {

template <class Tile, int Rows>
HIPATTN_DEVICE void clear_hidden_keys_in_group(const AttentionArgs& args, const QueryTile<Rows>& queries,
                                               const Tile& tile, int first_key, TileFlags flags) {
  if (!HIPATTN_RARELY(flags.has(kHides))) return;
  clear_non_finite<Tile::kType, kGroupThreads>(
      tile.row_major(0, 0), Tile::kRows * Tile::kColumns, thread_index() % kGroupThreads,
      [&](int index)
          HIPATTN_LAMBDA { return !is_seen_by_any(args, queries, first_key + Tile::row_of(index)); });
  fence_async_proxy();
  constexpr int kPastPingPong = 2;
  named_barrier_sync<kGroupThreads>(kPastPingPong + thread_index() / kGroupThreads);
}

}  // namespace hipattn::kernels
