// The tiles that a workgroup streams past its own rows, and which of them can skip masks and bounds.
#pragma once

#include "hip/arch/hints.h"
#include "hip/attention/sequence.h"

namespace hipattn::kernels {

template <bool Value>
struct Flag {
  static constexpr bool kValue = Value;
};

template <int Size>
class TileRange {
 public:
  // Of the `length` positions, some row needs those in `any`, and every row those in `all`. An interior tile
  // lies within `all`, and is followed by a whole tile, which it loads.
  HIPATTN_DEVICE TileRange(Range any, Range all, bool has_interior, int length)
      : tiles_{any.begin / Size, any.size() > 0 ? ceil_div(any.end, Size) : any.begin / Size},
        interior_{ceil_div(all.begin, Size), has_interior ? min_of(all.end / Size, length / Size - 1) : 0} {}

  // For a kernel in which other wavefronts load: any tile may follow an interior one.
  HIPATTN_DEVICE TileRange(Range any, Range all) : TileRange(any, all, true, all.end + Size) {}

  // One of `parts` nearly equal shares.
  HIPATTN_DEVICE TileRange share(int part, const Divisor& parts) const {
    int each = tiles_.size();
    const int longer = parts.take_from(each);
    TileRange range = *this;
    range.tiles_.begin += part * each + min_of(part, longer);
    range.tiles_.end = range.tiles_.begin + each + (part < longer ? 1 : 0);
    return range;
  }

  HIPATTN_DEVICE Range tiles() const { return tiles_; }
  HIPATTN_DEVICE TileRange part(Range tiles) const {
    TileRange range = *this;
    range.tiles_ = tiles;
    return range;
  }

  HIPATTN_DEVICE bool is_empty() const { return tiles_.size() == 0; }
  HIPATTN_DEVICE int first() const { return tiles_.begin * Size; }
  HIPATTN_DEVICE int end() const { return tiles_.end * Size; }

  // Calls `step(Flag<is interior>, first position, is last)` in order. Each form is compiled once.
  template <bool HasInteriorLoop = true, class Step>
  HIPATTN_DEVICE void for_each_tile(const Step& step) const {
    [[maybe_unused]] const int interior_end = min_of(interior_.end, tiles_.end - 1);
    HIPATTN_NO_UNROLL
    for (int tile = tiles_.begin; tile < tiles_.end; ++tile) {
      if constexpr (HasInteriorLoop) {
        if (tile >= interior_.begin) {
          await_all_loads();
          HIPATTN_NO_UNROLL
          for (; tile < interior_end; ++tile) step(Flag<true>{}, tile * Size, false);
        }
      }
      step(Flag<false>{}, tile * Size, tile + 1 == tiles_.end);
    }
  }

  // Calls `step(first position)` for every tile, interior or not.
  template <class Step>
  HIPATTN_DEVICE void for_each_tile_as_edge(const Step& step) const {
    HIPATTN_NO_UNROLL
    for (int tile = tiles_.begin; tile < tiles_.end; ++tile) step(tile * Size);
  }

 private:
  Range tiles_, interior_;
};

}  // namespace hipattn::kernels
