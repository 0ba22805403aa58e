// One head's K or V on its way through two tiles of LDS, a stage at a time. While the workgroup reads one
// tile, the next stage goes to the other, and where it passes through registers, the stage after that goes to
// those.
#pragma once

#include "hip/arch/hints.h"
#include "hip/attention/token_rows.h"
#include "hip/tile/swizzled_loader.h"

namespace hipattn::kernels {

template <class Tile, class Loader>
class RowStream {
  static constexpr DType kType = Tile::kType;

 public:
  static constexpr int kParts = Loader::kParts;

  HIPATTN_DEVICE RowStream(const HeadsView& view, const Tokens& tokens, int head, int columns)
      : view_(view),
        columns_(columns),
        row_bytes_(fits_buffer<kType>(view.access, view.position_stride, columns)
                       ? static_cast<uint32_t>(view.position_stride) * element_bytes(kType)
                       : 0),
        first_(static_cast<const Element<kType>*>(view.data) +
               uniform(view.offset(tokens.batch, tokens.first, head))),
        loader_(row_bytes_ / element_bytes(kType), columns) {}

  // Tokens after these read as zeros.
  HIPATTN_DEVICE void open(Range tokens) {
    length_ = tokens.end;
    unfetched_ = tokens.size();
    rows_ = {reinterpret_cast<const char*>(first_) + int64_t{row_bytes_} * tokens.begin, 0};
  }

  // Has the next fetches take the next `count` tokens.
  HIPATTN_DEVICE void advance(int count = Tile::kRows) {
    const int rows = min_of(unfetched_, count);
    unfetched_ -= rows;
    // Without `uniform`, the compiler pairs K's arithmetic with V's, and reorders all that lies between.
    rows_ = {static_cast<const char*>(rows_.base) + rows_.bytes, uniform(rows * row_bytes_)};
  }

  // Any other layout fetches zeros, and needs `gather` afterwards.
  HIPATTN_DEVICE bool is_fetched() const { return row_bytes_ != 0; }

  HIPATTN_DEVICE void fetch(int part, const Tile& tile) { loader_.fetch(part, rows_, tile); }
  HIPATTN_DEVICE void store(int part, const Tile& tile) const { loader_.store(part, tile); }

  HIPATTN_DEVICE void gather(int token, const Tile& tile) const {
    if (is_fetched()) return;
    const HeadsView& view = reread(view_);
    const auto row_address = [&](int row) HIPATTN_LAMBDA { return first_ + view.offset(0, token + row, 0); };
    loader_.gather(
        tile_source<kType>(row_address, length_ - token, columns_, view.column_stride, view.access), tile);
  }

 private:
  const HeadsView& view_;
  int columns_;
  uint32_t row_bytes_;  // from one to the next, or 0
  const Element<kType>* first_;
  int length_ = 0, unfetched_ = 0;
  BoundedBuffer rows_{};
  Loader loader_;
};

}  // namespace hipattn::kernels
