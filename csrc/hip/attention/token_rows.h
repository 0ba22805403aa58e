// One head of one sequence in q, k, v or a gradient, from a first column on: strided, or in the pages of a
// cache, which may be fp8.
#pragma once

#include "hip/attention/sequence.h"
#include "hip/tile/tile_source.h"

namespace hipattn::kernels {

template <DType Type, bool MayBePaged = false>
class TokenRows {
 public:
  HIPATTN_DEVICE TokenRows(const BatchArgs& batch, const HeadsView& view, const Tokens& tokens, int head,
                           int first_column, int columns)
      : batch_(batch), view_(view), tokens_(tokens), columns_(columns - first_column) {
    const int64_t offset =
        is_paged() ? view.offset(0, 0, head) : view.offset(tokens.batch, tokens.first, head);
    data_ = past(static_cast<const Element<Type>*>(view.data), offset + first_column * view.column_stride);
  }

  // The tokens from `first`, less `skipped` more columns.
  HIPATTN_DEVICE auto source(int first, int skipped = 0) const {
    const auto row_address = [*this, first, skipped](int row) HIPATTN_LAMBDA {
      return past(data_, offset_of(first + row) + skipped * view_.column_stride);
    };
    return tile_source<Type, MayBePaged>(row_address, tokens_.length - first, columns_ - skipped,
                                         view_.column_stride, view_.access, stored());
  }

  // `Interior` promises a whole tile of tokens, in whole chunks.
  template <bool Interior, class Loader, class Tile>
  HIPATTN_DEVICE void begin_load(Loader& loader, const Tile& tile, int first) const {
    if constexpr (Interior) {
      begin_whole(loader, tile, first, 0);
    } else {
      if constexpr (Loader::kCopiesColumnMajor) {
        if (view_.access == Access::along_columns && !is_paged() && !is_fp8(stored()) &&
            tokens_.length - first >= Tile::kRows &&
            loader.begin_column_major(data_ + offset_of(first), view_.position_stride, view_.column_stride,
                                      columns_)) {
          return;
        }
      }
      loader.begin(tile, source(first));
    }
  }

  // For an interior tile, less `skipped` more columns.
  template <class Loader, class Tile>
  HIPATTN_DEVICE void begin_whole(Loader& loader, const Tile& tile, int first, int skipped) const {
    loader.begin_whole(tile, data_ + first * view_.position_stride + skipped, view_.position_stride,
                       columns_ - skipped);
  }

 private:
  HIPATTN_DEVICE bool is_paged() const { return MayBePaged && batch_.block_table.data != nullptr; }
  HIPATTN_DEVICE DType stored() const { return MayBePaged && Type != DType::f32 ? view_.dtype : Type; }

  HIPATTN_DEVICE const Element<Type>* past(const Element<Type>* first, int64_t elements) const {
    if constexpr (!MayBePaged || Type == DType::f32) return first + elements;
    return reinterpret_cast<const Element<Type>*>(reinterpret_cast<const char*>(first) +
                                                  (elements << (is_fp8(stored()) ? 0 : 1)));
  }

  HIPATTN_DEVICE int64_t offset_of(int token) const {
    if (!is_paged()) return view_.offset(0, token, 0);
    int entry = tokens_.first + token;
    const int slot = batch_.page_size.take_from(entry);
    // Only a hidden key can have a bad page here (page_check.h).
    const int page = clamp_to(batch_.block_table.at(tokens_.batch, entry), 0, batch_.key_batches - 1);
    return view_.offset(page, slot, 0);
  }

  const BatchArgs& batch_;
  const HeadsView& view_;
  Tokens tokens_;
  const Element<Type>* data_;
  int columns_;
};

}  // namespace hipattn::kernels
