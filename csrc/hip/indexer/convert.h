// Loads of q and k that change the type on the way: fp32 or fp8 in memory, fp16 in LDS or registers.
#pragma once

#include "hip/indexer/shuffled_pages.h"
#include "hip/indexer/tiles.h"
#include "hip/tile/fp8.h"
#include "hip/tile/tile_loader.h"

namespace hipattn::kernels {

// The type that sizes a kernel's global loads. The tensor's own type decodes fp8.
constexpr DType stored_type(DType multiplied, int variant) {
  if (variant == kStoredAsMultiplied) return multiplied;
  return variant == kStoredAsF32 ? DType::f32 : DType::e4m3fn;
}

// Only an fp8 q may have fp8 weights.
template <DType Stored>
HIPATTN_DEVICE float weight_from(uint32_t bits, DType dtype) {
  if (is_fp8(Stored) && is_fp8(dtype)) return fp8_to_float(static_cast<uint8_t>(bits), dtype);
  if (dtype == DType::f16) return half_to_float(static_cast<uint16_t>(bits));
  return bit_cast<float>(dtype == DType::bf16 ? bits << 16 : bits);
}

// The stored elements that become one chunk of `Type`. With `InWords`, they need only 4-byte alignment.
template <DType Type, DType Stored, bool InWords = false>
struct StoredChunk {
  static constexpr int kLength = kChunkLength<Type>;
  using Part = Run<Stored, min_of(kLength, kChunkLength<Stored>)>;
  static constexpr int kParts = kLength / Part::kLength;

  Part part[kParts];

  template <class Source>
  static HIPATTN_DEVICE bool can_load(const Source& source, int width) {
    return source.access == Access::chunks && source.rows > 0 && source.columns > 0 &&
           (source.columns >= width || source.columns % kLength == 0);
  }

  static HIPATTN_DEVICE StoredChunk load(const Element<Stored>* aligned) {
    StoredChunk chunk;
    HIPATTN_UNROLL
    for (int p = 0; p < kParts; ++p) {
      const Element<Stored>* first = aligned + p * Part::kLength;
      if constexpr (InWords) {
        HIPATTN_UNROLL
        for (int w = 0; w < Part::kWords; ++w)
          chunk.part[p].word[w] = reinterpret_cast<const uint32_t*>(first)[w];
      } else {
        chunk.part[p] = Part::load(first);
      }
    }
    return chunk;
  }

  // What lies outside the source repeats a load from inside, for `convert` to zero. With no branch between
  // them, a lane's loads are all in flight at once.
  template <class Source>
  static HIPATTN_DEVICE StoredChunk load(const Source& source, int row, int column,
                                         bool is_shuffled = false) {
    const int offset = is_shuffled ? shuffled_column_offset(column) : column;
    return load(source.row_address(min_of(row, source.rows - 1)) + (column < source.columns ? offset : 0));
  }

  template <class Source>
  static HIPATTN_DEVICE StoredChunk gather(const Source& source, int row, int column) {
    StoredChunk chunk;
    HIPATTN_UNROLL
    for (int p = 0; p < kParts; ++p) {
      const Chunk<Stored> elements = source.gather(row, column + p * Part::kLength);
      HIPATTN_UNROLL
      for (int w = 0; w < Part::kWords; ++w) chunk.part[p].word[w] = elements.word[w];
    }
    return chunk;
  }

  // fp8 changes the order within a chunk, in q and k alike.
  HIPATTN_DEVICE Chunk<Type> convert(DType format, bool exists = true) const {
    Chunk<Type> chunk;
    HIPATTN_UNROLL
    for (int w = 0; w < 4; ++w) {
      if constexpr (Stored == Type) {
        chunk.word[w] = part[0].word[w];
      } else if constexpr (Stored == DType::f32) {
        const uint32_t* pair = &part[w / 2].word[w % 2 * 2];
        chunk.word[w] = pack_halves(bit_cast<float>(pair[0]), bit_cast<float>(pair[1]));
      } else {
        const WidenedFp8 pairs = widen_fp8(part[0].word[w / 2], format);
        chunk.word[w] = w % 2 == 0 ? pairs.first : pairs.second;
      }
      if (!exists) chunk.word[w] = 0;
    }
    return chunk;
  }
};

// A TileLoader for a source of the type `Stored`. With `InWords`, its chunks need only 4-byte alignment.
template <class Tile, int Threads, DType Stored, bool InWords = false,
          bool IsStaged = InWords || Stored != Tile::kType>
class ConvertingLoader {
  using Staged = StoredChunk<Tile::kType, Stored, InWords>;
  static constexpr int kChunksInRow = Tile::kColumns / Staged::kLength;
  static constexpr int kPassRows = Threads / kChunksInRow;
  static constexpr int kPasses = Tile::kRows / kPassRows;
  static_assert(Threads % kChunksInRow == 0 && Tile::kRows % kPassRows == 0);

 public:
  HIPATTN_DEVICE explicit ConvertingLoader(DType format) : format_(format) {}

  template <class Source>
  HIPATTN_DEVICE void begin(const Tile& tile, const Source& source) {
    staged_ = Staged::can_load(source, Tile::kColumns);
    rows_ = column() < source.columns ? source.rows : 0;
    if (staged_) return begin_chunks(tile, source);
    store_gathered(tile, source);
  }

  // `begin` and `finish` for a source that has only `gather`.
  template <class Source>
  HIPATTN_DEVICE void gather(const Tile& tile, const Source& source) {
    rows_ = Tile::kRows;
    store_gathered(tile, source);
  }

  template <class Source>
  HIPATTN_DEVICE void begin_chunks(const Tile& /*tile*/, const Source& source, bool is_shuffled = false) {
    staged_ = true;
    rows_ = column() < source.columns ? source.rows : 0;
    HIPATTN_UNROLL
    for (int pass = 0; pass < kPasses; ++pass)
      staged_chunks_[pass] = Staged::load(source, row(pass), column(), is_shuffled);
  }

  // The columns must fill the tile.
  HIPATTN_DEVICE void begin_whole(const Tile& /*tile*/, const Element<Stored>* first, int64_t row_stride,
                                  int /*columns*/) {
    staged_ = true;
    rows_ = Tile::kRows;
    const uint32_t offset = (row(0) * static_cast<uint32_t>(row_stride) + column()) * sizeof(*first);
    HIPATTN_UNROLL
    for (int pass = 0; pass < kPasses; ++pass)
      staged_chunks_[pass] = Staged::load(add_bytes(first + pass * kPassRows * row_stride, offset));
  }

  HIPATTN_DEVICE void finish(const Tile& tile) {
    if (!staged_) return;
    HIPATTN_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) store(tile, pass, staged_chunks_[pass]);
  }

 private:
  static HIPATTN_DEVICE unsigned thread() { return static_cast<unsigned>(thread_index()) % Threads; }
  static HIPATTN_DEVICE int row(int pass) {
    return static_cast<int>(thread() / kChunksInRow) + pass * kPassRows;
  }
  static HIPATTN_DEVICE int column() { return static_cast<int>(thread() % kChunksInRow) * Staged::kLength; }

  template <class Source>
  HIPATTN_DEVICE void store_gathered(const Tile& tile, const Source& source) const {
    HIPATTN_NO_UNROLL
    for (int pass = 0; pass < kPasses; ++pass)
      store(tile, pass, Staged::gather(source, row(pass), recomputed(column())));
  }

  HIPATTN_DEVICE void store(const Tile& tile, int pass, const Staged& chunk) const {
    chunk.convert(format_, row(pass) < rows_).store(tile.row_major(row(pass), column()));
  }

  Staged staged_chunks_[kPasses];
  DType format_;
  int rows_ = 0;  // that exist in this thread's column
  bool staged_ = false;
};

template <class Tile, int Threads, DType Stored>
class ConvertingLoader<Tile, Threads, Stored, false, false> : public TileLoader<Tile, Threads> {
 public:
  HIPATTN_DEVICE explicit ConvertingLoader(DType /*format*/) {}
};

}  // namespace hipattn::kernels
