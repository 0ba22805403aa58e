// The order of a launch's workgroups, each of which takes one tile of one head.
//
// Workgroups of a head run together, to share its tensors in L2. Under a causal mask tiles differ in work,
// and the longest must start early, so a section of several heads then takes its tiles in step.
//
// Some GPUs deal workgroups to their XCDs in turn, and each XCD has its own L2. A section that is a multiple
// of the XCDs keeps all of a head on one.
#pragma once

#include "hip/tile/divisor.h"
#include "hip/tile/layout.h"

namespace hipattn::kernels {

struct TileScheduler {
  Divisor section, tiles;
  int heads;  // counted over the batch, and over whatever else a kernel spreads across workgroups

  struct Place {
    int head;  // `heads` or more in a few workgroups of the last section, which have nothing to do
    int tile;
  };

  // A section has about `section_workgroups` workgroups or more.
  static constexpr TileScheduler of(int64_t heads, int64_t tiles, int64_t section_workgroups, int xcds) {
    const int64_t sections = clamp_to<int64_t>(heads * tiles / section_workgroups, 1, heads);
    // Whole heads must keep the XCDs about evenly busy.
    const int64_t multiple = ceil_div<int64_t>(heads, xcds) * xcds - heads <= heads / 16 ? xcds : 1;
    return {Divisor::of(static_cast<int>(ceil_div(heads, sections * multiple) * multiple)),
            Divisor::of(static_cast<int>(tiles)), static_cast<int>(heads)};
  }

  constexpr int64_t workgroups() const {
    return ceil_div<int64_t>(heads, section.value) * section.value * tiles.value;
  }

  constexpr Place place_of(unsigned workgroup) const {
    auto index = static_cast<int>(workgroup);
    const int member = section.take_from(index);
    const int tile = tiles.take_from(index);
    return {index * section.value + member, tile};
  }
};

// The forward pass takes a head's tiles from the last, whose rows have the most keys under a causal mask. But
// a last tile with few rows ends soon. It may be deferred until all others have started, and then fill the
// gaps.
struct ForwardScheduler {
  TileScheduler leading;  // of the tiles that are not deferred
  int heads;
  unsigned leading_workgroups, deferred_workgroups;

  static constexpr ForwardScheduler of(const TileScheduler& leading, bool defers_last) {
    return {leading, leading.heads, static_cast<unsigned>(leading.workgroups()),
            static_cast<unsigned>(defers_last ? leading.heads : 0)};
  }

  constexpr int64_t workgroups() const { return int64_t{leading_workgroups} + deferred_workgroups; }
  constexpr bool has_one_tile() const { return leading.tiles.value == 1 && deferred_workgroups == 0; }

  // How many of a head's tiles start before this one, if none is deferred.
  constexpr int rank_of(int tile) const { return leading.tiles.value - 1 - tile; }

  // In a long kernel AMD's compiler would call it, and then take the result to differ between lanes.
  [[gnu::always_inline]] constexpr TileScheduler::Place place_of(unsigned workgroup) const {
    if (workgroup >= leading_workgroups)
      return {static_cast<int>(workgroup - leading_workgroups), leading.tiles.value};
    const TileScheduler::Place place = leading.place_of(workgroup);
    return {place.head, leading.tiles.value - 1 - place.tile};
  }
};

}  // namespace hipattn::kernels
