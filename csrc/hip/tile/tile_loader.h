// Fills an LdsTile with all of a workgroup's threads, in two steps so that the loads overlap other work:
//
//   loader.begin(tile, source);   // nobody may still be reading the tile
//   ...
//   loader.finish(tile);
//   workgroup_sync();             // now everybody may
//
// Chunks wait in registers in between, or go straight to LDS where the target can do that.
// With `Threads` = kWaveSize, each wavefront fills a tile of its own, and wave_sync takes workgroup_sync's
// place.
#pragma once

#include "hip/arch/async_copy.h"
#include "hip/arch/hints.h"
#include "hip/arch/load_or_zeros.h"
#include "hip/tile/column_major_copy.h"
#include "hip/tile/element_copy.h"
#include "hip/tile/fp8_loader.h"
#include "hip/tile/lds_tile.h"
#include "hip/tile/tile_source.h"
#include "hip/tile/unaligned_chunk.h"

namespace hipattn::kernels {

// With `PrefetchesUnaligned`, contiguous rows of any alignment stay in flight too, in five VGPRs a chunk, and
// so do aligned columns. Every other layout is copied by elements in `begin`, and fp8 is widened there.
template <class Tile, int Threads, class Hint = NoCacheHint, bool PrefetchesUnaligned = false>
class TileLoader : ChunkGrid<Tile, Threads> {
  using Grid = ChunkGrid<Tile, Threads>;
  using Grid::first_row, Grid::row_at, Grid::column_in, Grid::takes_part, Grid::thread_;
  using Grid::kLength, Grid::kGroup, Grid::kPassRows, Grid::kPassColumns, Grid::kRowPasses,
      Grid::kColumnPasses;
  static constexpr DType kType = Tile::kType;
  static constexpr bool kDirect = kCopiesDirectly && !Tile::kTransposed;

  using ColumnMajor = ColumnMajorCopy<Tile, Threads>;
  static_assert(!PrefetchesUnaligned || kRowPasses * kColumnPasses * kGroup <= 32);

 public:
  // A direct loader has VGPRs to spare for a small tile.
  static constexpr bool kCopiesColumnMajor = PrefetchesUnaligned || (kDirect && ColumnMajor::kChunks <= 2);

  HIPATTN_DEVICE explicit TileLoader(Hint hint = Hint()) : hint_(hint) {}

  template <class Source>
  HIPATTN_DEVICE void begin(const Tile& tile, const Source& source) {
    thread_ = recomputed(thread_index());
    staged_ = source.has_whole_chunks(Tile::kColumns);
    if (staged_) {
      fetch_rows(tile, source);
    } else if (is_unaligned(source)) {
      fetch_unaligned(source);
    } else {
      copy_unfetched(tile, source);
    }
  }

  // `begin` for a source that has whole chunks.
  template <class Source>
  HIPATTN_DEVICE void begin_chunks(const Tile& tile, const Source& source) {
    thread_ = recomputed(thread_index());
    staged_ = true;
    fetch_rows(tile, source);
  }

  // See ColumnMajorCopy. If this returns false, call `begin`.
  HIPATTN_DEVICE bool begin_column_major(const Element<kType>* first, int64_t row_stride,
                                         int64_t column_stride, int columns) {
    if (columns <= 0 || !ColumnMajor::takes(first, row_stride, column_stride)) return false;
    thread_ = recomputed(thread_index());
    staged_ = false;
    column_major_columns_ = columns;
    HIPATTN_UNROLL
    for (int index = 0; index < ColumnMajor::kChunks; ++index)
      chunk_at(index) = ColumnMajor(thread_, index).load(first, column_stride, columns);
    return true;
  }

  // `begin` in three parts, for chunks that wait in registers. Only the last needs the tile to be free. Loads
  // return in order, so a row that is looked up in memory must be located before any is fetched.
  template <class Source>
  HIPATTN_DEVICE void locate(const Source& source) {
    static_assert(!kDirect);
    thread_ = recomputed(thread_index());
    staged_ = source.has_whole_chunks(Tile::kColumns);
    HIPATTN_UNROLL
    for (int index = 0; index < kRowPasses * kGroup; ++index) {
      starts_[index] = staged_ && row_at(index) < source.rows ? source.row_address(row_at(index)) : nullptr;
    }
  }
  template <class Source>
  HIPATTN_DEVICE void fetch(const Tile& tile, const Source& source) {
    if (is_unaligned(source)) return fetch_unaligned(source);
    HIPATTN_UNROLL
    for (int index = 0; index < kRowPasses * kGroup; ++index) {
      const bool exists = starts_[index] != nullptr;
      fetch_row(tile, index / kGroup, index % kGroup, exists ? starts_[index] + column_in(0) : nullptr,
                exists ? source.columns : 0);
    }
  }
  template <class Source>
  HIPATTN_DEVICE void copy_unfetched(const Tile& tile, const Source& source) {
    if constexpr (Source::kReadsMemory && element_bytes(kType) == 2) {
      if (HIPATTN_RARELY(source.needs_widening())) return Fp8Loader<Tile, Threads, 1>().copy(tile, source);
    }
    if (!staged_ && !is_unaligned(source))
      ElementCopy<Tile, Threads>::template run<!PrefetchesUnaligned>(tile, source, thread_ % Threads);
  }

  // For main loops: every row exists, access is by chunks, `columns` is a multiple of their length, and
  // `row_stride` is from 0 to kMaxWholeRowStride. An address is then a uniform base plus a 32-bit offset.
  HIPATTN_DEVICE void begin_whole(const Tile& tile, const Element<kType>* first, int64_t row_stride,
                                  int columns) {
    thread_ = thread_index();
    staged_ = true;
    const uint32_t offset = (first_row() * static_cast<uint32_t>(row_stride) + column_in(0)) * sizeof(*first);
    HIPATTN_UNROLL
    for (int pass = 0; pass < kRowPasses; ++pass) {
      HIPATTN_UNROLL
      for (int r = 0; r < kGroup; ++r) {
        const int row = pass * kPassRows + r;
        if constexpr (kDirect) {
          fetch_row(tile, pass, r, add_bytes(first + row * row_stride, offset), columns);
        } else {
          fetch_whole_row(pass, r, first, row * static_cast<uint32_t>(row_stride) * sizeof(*first), offset,
                          columns);
        }
      }
    }
  }

  HIPATTN_DEVICE void finish(const Tile& tile) {
    store(tile);
    if constexpr (kDirect) wait_for_copies();
  }

  // `finish` without the wait for direct copies, which a later one then covers.
  HIPATTN_DEVICE void store(const Tile& tile) {
    const bool was_unaligned = PrefetchesUnaligned && unaligned_columns_ > 0;
    if (was_unaligned) realign_chunks();
    if (kCopiesColumnMajor && column_major_columns_ > 0) store_column_major(tile);
    if (was_unaligned || (!kDirect && staged_)) {
      HIPATTN_UNROLL
      for (int pass = 0; pass < kRowPasses; ++pass) {
        HIPATTN_UNROLL
        for (int c = 0; c < kColumnPasses; ++c) {
          if (takes_part(c)) tile.store(first_row() + pass * kPassRows, column_in(c), chunks_[pass][c]);
        }
      }
    }
  }

 private:
  HIPATTN_DEVICE Chunk<kType>& chunk_at(int index) {
    return chunks_[index / kGroup / kColumnPasses][index / kGroup % kColumnPasses][index % kGroup];
  }

  template <class Source>
  HIPATTN_DEVICE void fetch_rows(const Tile& tile, const Source& source) {
    HIPATTN_UNROLL
    for (int pass = 0; pass < kRowPasses; ++pass) {
      HIPATTN_UNROLL
      for (int r = 0; r < kGroup; ++r) {
        const int row = first_row() + pass * kPassRows + r;
        const bool exists = row < source.rows;
        const bool has_address = exists || (kDirect && !Source::kReadsMemory);  // spares a branch
        fetch_row(tile, pass, r, has_address ? source.row_address(row) + column_in(0) : nullptr,
                  exists ? source.columns : 0);
      }
    }
  }

  // Whether fetch_unaligned takes the source. `staged_` must be set.
  template <class Source>
  HIPATTN_DEVICE bool is_unaligned(const Source& source) const {
    return PrefetchesUnaligned && !staged_ && source.column_stride == 1 && source.columns >= kLength &&
           source.rows > 0 && !source.needs_widening();
  }

  // What lies outside the source repeats a load from inside, so that no load stands under a branch.
  template <class Source>
  HIPATTN_DEVICE void fetch_unaligned(const Source& source) {
    unaligned_rows_ = source.rows;
    unaligned_columns_ = source.columns;
    odd_rows_ = 0;
    HIPATTN_UNROLL
    for (int index = 0; index < kRowPasses * kGroup; ++index) {
      const Element<kType>* row = source.row_address(min_of(row_at(index), source.rows - 1));
      HIPATTN_UNROLL
      for (int c = 0; c < kColumnPasses; ++c) {
        const int column = min_of(column_in(c), source.columns - kLength);
        odd_rows_ |= load_unaligned<kType>(row + column, chunks_[index / kGroup][c][index % kGroup],
                                           last_elements_[index][c])
                     << (index * kColumnPasses + c);
      }
    }
  }

  HIPATTN_DEVICE void realign_chunks() {
    thread_ = recomputed(thread_index());
    HIPATTN_UNROLL
    for (int index = 0; index < kRowPasses * kGroup; ++index) {
      HIPATTN_UNROLL
      for (int c = 0; c < kColumnPasses; ++c) {
        const int skipped = max_of(0, column_in(c) + kLength - unaligned_columns_);
        Chunk<kType>& chunk = chunks_[index / kGroup][c][index % kGroup];
        await_load(last_elements_[index][c]);
        chunk = realign(chunk, last_elements_[index][c], odd_rows_ >> (index * kColumnPasses + c) & 1,
                        skipped, row_at(index) < unaligned_rows_);
      }
    }
    unaligned_columns_ = 0;
  }

  HIPATTN_DEVICE void store_column_major(const Tile& tile) {
    thread_ = recomputed(thread_index());
    HIPATTN_UNROLL
    for (int index = 0; index < ColumnMajor::kChunks; ++index)
      ColumnMajor(thread_, index).store(tile, chunk_at(index), column_major_columns_);
    column_major_columns_ = 0;
  }

  // `start` is the thread's first chunk in the row.
  HIPATTN_DEVICE void fetch_row(const Tile& tile, int pass, int r, const Element<kType>* start, int columns) {
    HIPATTN_UNROLL
    for (int c = 0; c < kColumnPasses; ++c) {
      const int column = column_in(c);
      if constexpr (kDirect) {
        if (!takes_part(c)) continue;
        copy_async<kChunkBytes>(tile.row_major(first_row() + pass * kPassRows, column),
                                start + c * kPassColumns, column < columns, hint_);
      } else {
        Chunk<kType> chunk{};
        if (takes_part(c) && column < columns) chunk = Chunk<kType>::load(start + c * kPassColumns);
        chunks_[pass][c][r] = chunk;
      }
    }
  }

  HIPATTN_DEVICE void fetch_whole_row(int pass, int r, const void* first, uint32_t row_offset,
                                      uint32_t offset, int columns) {
    static_assert(Tile::kRows * kMaxWholeRowStride * element_bytes(kType) < kAbsent);
    HIPATTN_UNROLL
    for (int c = 0; c < kColumnPasses; ++c) {
      const bool present = takes_part(c) && column_in(c) < columns;
      const uint32_t own = present ? offset + c * kPassColumns * element_bytes(kType) : kAbsent;
      chunks_[pass][c][r] = load_or_zeros<Chunk<kType>>(first, row_offset, own);
    }
  }

  // Left unset on some path, these would hold their registers all round the caller's loop.
  Chunk<kType> chunks_[kRowPasses][kColumnPasses][kGroup] = {};
  const Element<kType>* starts_[kRowPasses * kGroup] = {};
  int column_major_columns_ = 0;  // 0 unless such chunks wait, as with unaligned_columns_
  // For unaligned rows: see unaligned_chunk.h.
  uint32_t last_elements_[kRowPasses * kGroup][kColumnPasses] = {};
  uint32_t odd_rows_ = 0;  // a bit for each chunk
  int unaligned_rows_ = 0, unaligned_columns_ = 0;
  bool staged_ = false;
  Hint hint_;
};

template <class Tile, int Threads, bool PrefetchesUnaligned = true>
using UnalignedLoader = TileLoader<Tile, Threads, NoCacheHint, PrefetchesUnaligned>;

}  // namespace hipattn::kernels
