// How Hopper's persistent attention kernels go through their work.
#pragma once

#include "hip/attention/tile_scheduler.h"
#include "hopper/common/ring.h"

namespace hipattn::kernels {

// Calls `work(sequence, key head, tile)` for one place of `order` in each round. The rounds run back and
// forth across the workgroups, which evens out tiles that shrink.
template <class Order, class Work>
HIPATTN_DEVICE void for_each_head_tile(const Order& order, const Divisor& key_heads, unsigned workgroup,
                                       const Work& work) {
  const auto count = static_cast<unsigned>(order.workgroups());
  HIPATTN_NO_UNROLL
  for (unsigned first = 0, turn = workgroup; first + turn < count;
       first += block_count(), turn = block_count() - 1 - turn) {
    const TileScheduler::Place place = order.place_of(first + turn);
    int sequence = place.head;
    const int key_head = key_heads.take_from(sequence);
    if (place.head < order.heads) work(sequence, key_head, place.tile);
  }
}

}  // namespace hipattn::kernels
