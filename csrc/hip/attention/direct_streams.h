// The streams (stream_source.h) of the families that load straight to LDS, and read it either way. Tiles
// take turns in two or three buffers.
#pragma once

#include "hip/attention/stream_source.h"
#include "hip/tile/product.h"
#include "hip/tile/swizzled_atoms.h"
#include "hip/tile/swizzled_loader.h"
#include "hip/tile/tile_loader.h"

namespace hipattn::kernels {

// By direct copies, with all of a workgroup's threads.
template <class Product, int Rows, int Columns, int Width, int Buffers, int Threads>
class PaddedStream {
  using Tile = LdsTile<Product, Rows, Columns, Sum::over_either>;
  static constexpr DType kType = Tile::kType;
  static constexpr int kLength = kChunkLength<kType>;
  static constexpr int kLastOffset = (Buffers - 1) * Tile::kBytes;
  // A row belongs to one wavefront. A thread's rows lie a multiple of 8 apart, and so are aligned alike.
  static constexpr int kLanesInRow = max_of(8, Threads / Rows);
  static constexpr int kRowStep = Threads / kLanesInRow;
  static constexpr int kColumnStep = kLanesInRow * kLength;
  static_assert(kRowStep % 8 == 0 && Rows % kRowStep == 0 && Columns % kColumnStep == 0);

 public:
  HIPATTN_DEVICE PaddedStream(const StreamSource& source, char* lds)
      : tokens_(source.rows<kType>()),
        lds_(lds),
        first_column_(Width < Columns ? source.first_column : 0),
        end_(source.end),
        has_rows_(source.has_contiguous_rows()),
        is_aligned_(has_rows_ && tokens_.source(0).has_whole_chunks(Columns)),
        row_bytes_(static_cast<uint32_t>(source.view.position_stride) * element_bytes(kType)) {}

  HIPATTN_DEVICE void start(int first) {
    from_ = reinterpret_cast<const char*>(tokens_.source(first).row_address(own_row()) + own_column());
    begin_step<false>(first, true);
  }

  template <bool Interior>
  HIPATTN_DEVICE void begin_step(int next, bool exists) {
    const auto source = tokens_.source(next);
    must_shift_ = false;
    if (Interior || (exists && is_aligned_)) {
      for_each_chunk([&](int row, int column) HIPATTN_LAMBDA {
        const bool present = (Interior ? is_before(next, end_) : own_row() + row < source.rows) &&
                             own_column() + column < source.columns;
        copy_async<kChunkBytes>(own_chunk(row, column), address(from_, row, column), present);
      });
    } else if (Columns <= 128 && exists && has_rows_ && source.rows >= Rows) {
      must_shift_ = true;
      copy_unaligned(source.columns);
    } else if (HIPATTN_RARELY(exists)) {
      ElementCopy<Tile, Threads>::run(other(), source, recomputed(thread_index()));
    }
    from_ += Rows * row_bytes_;
  }

  template <bool Interior>
  HIPATTN_DEVICE void land() {
    wait_for_copies();
    if (Interior || !must_shift_) return;
    wave_sync();
    for_each_chunk([&](int row, int column) HIPATTN_LAMBDA {
      const auto* words = reinterpret_cast<const uint32_t*>(own_chunk(row, column)) + skew() / 4;
      Chunk<kType> chunk;
      HIPATTN_UNROLL
      for (int w = 0; w < chunk.kWords; ++w) chunk.word[w] = shifted_word(words[w], words[w + 1], skew());
      wave_sync();
      chunk.store(own_chunk(row, column));
    });
  }
  HIPATTN_DEVICE void end_step(int buffer) { offset_ = buffer * Tile::kBytes; }

  template <int Depth>
  HIPATTN_DEVICE auto rows() const {
    return Tile(lds_ + offset_).template rows_from<Depth>();
  }
  HIPATTN_DEVICE auto columns() const { return Tile(lds_ + offset_).columns_from(first_column_); }
  HIPATTN_DEVICE LdsBytes columns_bytes() const { return {lds_ + offset_, Tile::kBytes}; }

 private:
  HIPATTN_DEVICE Tile other() const {
    return Tile(lds_ + (offset_ == kLastOffset ? 0 : offset_ + Tile::kBytes));
  }

  // The rest count rows and columns from the thread's first chunk.
  static HIPATTN_DEVICE int own_row() { return static_cast<unsigned>(thread_index()) / kLanesInRow; }
  static HIPATTN_DEVICE int own_column() {
    return static_cast<unsigned>(thread_index()) % kLanesInRow * kLength;
  }
  HIPATTN_DEVICE Element<kType>* own_chunk(int row, int column) const {
    return other().row_major(own_row(), own_column()) + row * Product::kKind.pitch(Columns) + column;
  }
  HIPATTN_DEVICE const char* address(const char* first, int row, int column) const {
    return first + row * row_bytes_ + column * element_bytes(kType);
  }
  HIPATTN_DEVICE unsigned skew() const { return reinterpret_cast<uintptr_t>(from_) % kChunkBytes; }

  template <class Visit>
  static HIPATTN_DEVICE void for_each_chunk(const Visit& visit) {
    HIPATTN_UNROLL
    for (int row = 0; row < Rows; row += kRowStep) {
      HIPATTN_UNROLL
      for (int column = 0; column < Columns; column += kColumnStep) visit(row, column);
    }
  }

  // Copies the aligned chunks that cover each row, up to its end. The last one lands in the row's padding.
  HIPATTN_DEVICE void copy_unaligned(int columns) const {
    const auto copy = [&](int row, int column) HIPATTN_LAMBDA {
      const int bytes = (columns - own_column() - column) * element_bytes(kType) + static_cast<int>(skew());
      copy_first_bytes_async(own_chunk(row, column), address(from_ - skew(), row, column),
                             clamp_to(bytes, 0, kChunkBytes));
    };
    for_each_chunk(copy);
    if (own_column() != 0) return;
    HIPATTN_UNROLL
    for (int row = 0; row < Rows; row += kRowStep) copy(row, Columns);
  }

  TokenRows<kType> tokens_;
  char* lds_;
  int first_column_, end_;
  bool has_rows_, is_aligned_;
  uint32_t row_bytes_;
  const char* from_ = nullptr;  // the thread's first chunk in the next tile
  int offset_ = kLastOffset;
  bool must_shift_ = false;
};

// By gfx950's loads to LDS, with the `Threads` threads from a multiple of that. swizzled_atoms.h reads its
// tiles.
template <DType Type, int Rows, int Columns, int Width, int Threads>
class SwizzledStream {
  using Tile = SwizzledTile<Type, Rows, Columns>;
  using Loader = SwizzledLoader<Tile, Threads / kWaveSize>;

 public:
  HIPATTN_DEVICE SwizzledStream(const StreamSource& source, char* lds)
      : tokens_(source.rows<Type>()),
        lds_(lds),
        first_column_(Width < Columns ? source.first_column : 0),
        data_(tokens_.source(0).row_address(0)),
        row_stride_(source.has_whole_chunks ? static_cast<uint32_t>(source.view.position_stride) : 0),
        length_(source.tokens.length),
        end_(source.end),
        loader_(row_stride_, source.columns) {}

  HIPATTN_DEVICE void start(int first) { begin_step<false>(first, true); }

  template <bool Interior>
  HIPATTN_DEVICE void begin_step(int next, bool exists) {
    next_ = next;
    const int rows = Interior ? (is_before(next, end_) ? Rows : 0)
                     : exists ? min_of(length_ - next, Rows)
                              : 0;
    const BoundedBuffer buffer =
        rows_in_buffer<Type>(data_ + uint64_t{row_stride_} * static_cast<unsigned>(next), row_stride_, rows);
    HIPATTN_UNROLL
    for (int piece = 0; piece < Loader::kParts; ++piece) loader_.fetch(piece, buffer, other());
  }

  template <bool Interior>
  HIPATTN_DEVICE void land() {
    await_lds_loads();
    if (!Interior && HIPATTN_RARELY(row_stride_ == 0)) {
      loader_.gather(tokens_.source(next_), other());
      await_all_loads();
    }
  }

  HIPATTN_DEVICE void end_step(int buffer) { offset_ = buffer * Tile::kBytes; }

  template <int Depth>
  HIPATTN_DEVICE WholeTileOperand<Tile, Depth> rows() const {
    return {Tile(lds_ + offset_)};
  }
  HIPATTN_DEVICE WholeTileOperand<Tile, Rows> columns() const {
    return {Tile(lds_ + offset_ + first_column_ * Rows * element_bytes(Type))};
  }
  HIPATTN_DEVICE LdsBytes columns_bytes() const { return {lds_ + offset_, Tile::kBytes}; }

 private:
  HIPATTN_DEVICE Tile other() const { return Tile(lds_ + Tile::kBytes - offset_); }

  TokenRows<Type> tokens_;
  char* lds_;
  int first_column_;
  const Element<Type>* data_;
  uint32_t row_stride_;  // 0, which empties the buffer, for a layout that must be gathered
  int length_, end_;
  int next_ = 0;
  int offset_ = Tile::kBytes;
  Loader loader_;
};

}  // namespace hipattn::kernels
