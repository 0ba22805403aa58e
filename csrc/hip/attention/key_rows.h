// K and V as the tiled and the wide loops read them: strided, from any cache, or from one whose keys are
// looked up a step ahead. A loop calls
//
//   open(first)                         before its first load
//   advance(first)                      at the start of each step, and a barrier before it loads the next
//   tile keys, values                        as TokenRows, with a Loader
#pragma once

#include "hip/attention/forward_tiles.h"
#include "hip/attention/key_offsets.h"
#include "hip/attention/token_rows.h"
#include "hip/tile/tile_loader.h"

namespace hipattn::kernels {

template <DType Type, bool MayBePaged>
struct StridedKeyRows {
  static constexpr bool kMayBeFp8 = MayBePaged && Type != DType::f32;
  template <class Tile, int Threads, bool PrefetchesUnaligned>
  using Loader = UnalignedLoader<Tile, Threads, PrefetchesUnaligned>;

  HIPATTN_DEVICE StridedKeyRows(const AttentionArgs& args, const Tokens& tokens, int head, int first_value,
                                char* /*lds*/)
      : keys(args.batch, args.k, tokens, head, 0, args.head_size),
        values(args.batch, args.v, tokens, head, first_value, args.value_size) {}

  HIPATTN_DEVICE void open(int /*first*/) {}
  HIPATTN_DEVICE void advance(int /*first*/) {}

  TokenRows<Type, MayBePaged> keys, values;
};

// For the tiles that have been published.
template <DType Type, class Offsets, bool IsFp8>
class LocatedRows {
 public:
  HIPATTN_DEVICE LocatedRows(int64_t* offsets, const HeadsView& view, int head, int length, int columns)
      : offsets_(offsets),
        view_(view),
        data_(head_in_cache(view, head)),
        length_(length),
        columns_(columns) {}

  HIPATTN_DEVICE auto source(int first, int skipped = 0) const {
    return source(first, skipped, view_.column_stride);
  }

  template <bool Interior, class Loader, class Tile>
  HIPATTN_DEVICE void begin_load(Loader& loader, const Tile& tile, int first) const {
    if constexpr (Interior) {
      begin_whole(loader, tile, first, 0);
    } else {
      loader.begin(tile, source(first));
    }
  }

  template <class Loader, class Tile>
  HIPATTN_DEVICE void begin_whole(Loader& loader, const Tile& tile, int first, int skipped) const {
    auto rows = source(first, skipped, 1);
    rows.rows = Tile::kRows;
    loader.begin_chunks(tile, rows);
  }

 private:
  HIPATTN_DEVICE auto source(int first, int skipped, int64_t column_stride) const {
    const auto row_address = [data = data_ + skipped * column_stride * (IsFp8 ? 1 : 2),
                              offsets = Offsets::in_tile(offsets_, first)](int row) HIPATTN_LAMBDA {
      return reinterpret_cast<const Element<Type>*>(data + offsets[row]);
    };
    return tile_source<Type>(row_address, length_ - first, columns_ - skipped, column_stride, view_.access,
                             IsFp8 ? view_.dtype : Type);
  }

  int64_t* offsets_;
  const HeadsView& view_;
  const char* data_;
  int length_, columns_;
};

template <DType Type, int Keys, bool IsFp8>
class LocatedKeyRows {
  using Offsets = KeyOffsets<Keys>;
  Offsets offsets_;

 public:
  static constexpr bool kMayBeFp8 = IsFp8;
  template <class Tile, int Threads, bool PrefetchesUnaligned>
  using Loader = Choose<IsFp8, Fp8Loader<Tile, Threads>, TileLoader<Tile, Threads>>;

  HIPATTN_DEVICE LocatedKeyRows(const AttentionArgs& args, const Tokens& tokens, int head,
                                int /*first_value*/, char* lds)
      : offsets_(args, tokens, thread_index(), lds),
        keys(offsets_.of(false), args.k, head, tokens.length, args.head_size),
        values(offsets_.of(true), args.v, head, tokens.length, args.value_size) {}

  HIPATTN_DEVICE void open(int first) {
    offsets_.look_up(first);
    advance(first - Keys);
    workgroup_sync();
  }

  HIPATTN_DEVICE void advance(int first) {
    if (thread_index() >= Keys) return;
    offsets_.publish(first + Keys);
    offsets_.look_up(first + 2 * Keys);
  }

  LocatedRows<Type, Offsets, IsFp8> keys, values;
};

template <class Product, int Size, int Variant, int Keys>
using KeyRows =
    Choose<is_paged_variant(Variant) && Product::kKind.is_matrix(),
           LocatedKeyRows<Product::kKind.dtype, Keys, Variant == kFp8PagedForward>,
           StridedKeyRows<Product::kKind.dtype,
                          Variant == kGeneralForward && serves_caches(Product::kKind, Size, Variant)>>;

}  // namespace hipattn::kernels
