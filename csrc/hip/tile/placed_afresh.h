// An accumulator that works out a lane's rows and columns anew when it is stored. gfx11's fullest kernels
// have no VGPRs in which to keep them through a main loop.
#pragma once

#include "hip/tile/elements.h"

namespace hipattn::kernels {

template <class Sums>
struct WithFreshPlaces : Sums {
  static HIPATTN_DEVICE int row(int slot) { return Sums::row_in_lane(slot, recomputed(lane_index())); }

  template <DType Out, class Visit>
  HIPATTN_DEVICE void emit(const Visit& visit) const {
    const int first = Sums::column_in_lane(0, recomputed(lane_index()));
    Sums::template emit<Out>([&](int r, int column, const auto& run)
                                 HIPATTN_LAMBDA { visit(r, column - Sums::column(0) + first, run); });
  }
};

template <class Sums, bool IsWanted = true>
using PlacedAfresh = Choose<IsWanted && kFamily == Family::rdna3, WithFreshPlaces<Sums>, Sums>;

}  // namespace hipattn::kernels
