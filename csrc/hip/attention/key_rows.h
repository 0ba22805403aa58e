// One head of one sequence in K or V, from a first column on: strided, or in the pages of a cache.
#pragma once

#include "hip/attention/sequence.h"
#include "hip/tile/tile_source.h"

namespace hipattn::kernels {

template <DType Type, bool MayBePaged>
class KeyRows {
 public:
  HIPATTN_DEVICE KeyRows(const BatchArgs& batch, const HeadsView& view, const Sequence& sequence, int head,
                         int first_column, int columns)
      : batch_(batch), view_(view), sequence_(sequence), columns_(columns - first_column) {
    const int64_t offset =
        is_paged() ? view.offset(0, 0, head) : view.offset(sequence.keys.batch, sequence.keys.first, head);
    data_ = static_cast<const Element<Type>*>(view.data) + offset + first_column * view.column_stride;
  }

  // The keys from `first_key`, less `skipped` more columns.
  HIPATTN_DEVICE auto source(int first_key, int skipped = 0) const {
    const auto row_address = [this, first_key, skipped](int row) HIPATTN_LAMBDA {
      return data_ + key_offset(first_key + row) + skipped * view_.column_stride;
    };
    return tile_source<Type>(row_address, sequence_.keys.length - first_key, columns_ - skipped,
                             view_.column_stride, view_.access);
  }

  // `Interior` promises a whole tile of keys, and AttentionArgs::has_interior_tiles.
  template <bool Interior, class Loader, class Tile>
  HIPATTN_DEVICE void begin_load(Loader& loader, const Tile& tile, int first_key) const {
    if constexpr (Interior) {
      loader.begin_whole(tile, data_ + first_key * view_.position_stride, view_.position_stride, columns_);
    } else {
      loader.begin(tile, source(first_key));
    }
  }

 private:
  HIPATTN_DEVICE bool is_paged() const { return MayBePaged && batch_.block_table.data != nullptr; }

  HIPATTN_DEVICE int64_t key_offset(int key) const {
    if (!is_paged()) return key * view_.position_stride;
    int entry = sequence_.keys.first + key;
    const int slot = batch_.page_size.take_from(entry);
    const int page = clamp_to(batch_.block_table.at(sequence_.index, entry), 0, batch_.key_batches - 1);
    return view_.offset(page, slot, 0);
  }

  const BatchArgs& batch_;
  const HeadsView& view_;
  const Sequence& sequence_;
  const Element<Type>* data_;
  int columns_;
};

}  // namespace hipattn::kernels
