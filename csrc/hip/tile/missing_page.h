// The check of a block table that attention and the indexer share.
#pragma once

#include "hip/tile/elements.h"

namespace hipattn::kernels {

// Whether any of the entries from `first` to `last` names a page that a cache of `pages` lacks.
// `page_at(entry)` reads the table. The whole wavefront must call this.
template <class PageAt>
HIPATTN_DEVICE bool names_missing_page(int first, int last, int pages, const PageAt& page_at) {
  constexpr int kInFlight = 4;
  unsigned highest = 0;  // unsigned, so that a negative page is too high
  HIPATTN_NO_UNROLL
  for (; first <= last; first += kInFlight * kWaveSize) {
    HIPATTN_UNROLL
    for (int load = 0; load < kInFlight; ++load) {
      const int entry = min_of(first + load * kWaveSize + lane_index(), last);
      highest = max_of(highest, static_cast<unsigned>(page_at(entry)));
    }
  }
  return any_lane(highest >= static_cast<unsigned>(pages));
}

}  // namespace hipattn::kernels
