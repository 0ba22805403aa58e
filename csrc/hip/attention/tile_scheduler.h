// The order of a launch's blocks, each of which takes one tile of one head.
//
// Blocks of a head run together, to share its tensors in L2. Under a causal mask tiles differ in work, and
// the longest must start early, so a section of several heads then takes its tiles in step.
//
// Some GPUs deal blocks to their dies in turn, and each die has its own L2. A section that is a multiple of
// the dies keeps all of a head on one.
#pragma once

#include "hip/tile/divisor.h"
#include "hip/tile/layout.h"

namespace hipattn::kernels {

struct TileScheduler {
  Divisor section, tiles;
  int heads;  // counted over the batch, and over whatever else a kernel spreads across blocks

  struct Place {
    int head;  // `heads` or more in a few blocks of the last section, which have nothing to do
    int tile;
  };

  // A section has about `section_blocks` blocks or more.
  static constexpr TileScheduler of(int64_t heads, int64_t tiles, int64_t section_blocks, int dies) {
    const int64_t sections = clamp_to<int64_t>(heads * tiles / section_blocks, 1, heads);
    // Whole heads must keep the dies about evenly busy.
    const int64_t unit = ceil_div<int64_t>(heads, dies) * dies - heads <= heads / 16 ? dies : 1;
    return {Divisor::of(static_cast<int>(ceil_div(heads, sections * unit) * unit)),
            Divisor::of(static_cast<int>(tiles)), static_cast<int>(heads)};
  }

  constexpr int64_t blocks() const {
    return ceil_div<int64_t>(heads, section.value) * section.value * tiles.value;
  }

  constexpr Place place_of(unsigned block) const {
    auto index = static_cast<int>(block);
    const int member = section.take_from(index);
    const int tile = tiles.take_from(index);
    return {index * section.value + member, tile};
  }
};

// The forward pass takes a head's tiles from the last, whose rows have the most keys under a causal mask. But
// a last tile with few rows ends soon. It may wait until all others have started, and then fill the gaps.
struct ForwardScheduler {
  TileScheduler leading;  // of the tiles that don't wait
  int heads;
  unsigned leading_blocks, waiting_blocks;

  static constexpr ForwardScheduler of(const TileScheduler& leading, bool last_waits) {
    return {leading, leading.heads, static_cast<unsigned>(leading.blocks()),
            static_cast<unsigned>(last_waits ? leading.heads : 0)};
  }

  constexpr int64_t blocks() const { return int64_t{leading_blocks} + waiting_blocks; }
  constexpr bool has_one_tile() const { return leading.tiles.value == 1 && waiting_blocks == 0; }

  // In a long kernel AMD's compiler would call it, and then take the result to differ between lanes.
  [[gnu::always_inline]] constexpr TileScheduler::Place place_of(unsigned block) const {
    if (block >= leading_blocks) return {static_cast<int>(block - leading_blocks), leading.tiles.value};
    const TileScheduler::Place place = leading.place_of(block);
    return {place.head, leading.tiles.value - 1 - place.tile};
  }
};

}  // namespace hipattn::kernels
