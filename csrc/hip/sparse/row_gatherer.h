// Gathers the rows of a tile's keys into LDS, with all of a workgroup's threads. A thread takes chunks of one
// row. A skipped key's row becomes zeros, and the columns past the head size zeros or the row's first values.
//
//   gatherer.begin(entries, tile);   // where it copies directly, the tile must be free by now
//   ...
//   gatherer.land(entries, ..., tile, ...);    // elsewhere, only now
#pragma once

#include "hip/arch/async_copy.h"
#include "hip/arch/load_or_zeros.h"
#include "hip/arch/schedule.h"
#include "hip/sparse/key_entries.h"
#include "hip/sparse/strided_row.h"
#include "hip/tile/product.h"

namespace hipattn::kernels {

template <class Shape>
using KeyTile = LdsTile<TileProduct<Shape::kType, Shape::kTiles.kind.path>, Shape::kKeys, Shape::kSize,
                        Sum::over_columns>;

// Deferred sums are placed in this many slots: see key_stream.h.
inline constexpr int kLandingSlots = 4, kSumSlots = 8;

template <class Shape>
struct RowGrid {
  static constexpr int kLanesInRow = Shape::kThreads / Shape::kKeys;

  static HIPATTN_DEVICE int key(unsigned thread = thread_index()) { return thread / kLanesInRow; }
  static HIPATTN_DEVICE int lane(unsigned thread = thread_index()) { return thread % kLanesInRow; }
};

template <class Shape>
class RowGatherer {
  using Grid = RowGrid<Shape>;
  using Tile = KeyTile<Shape>;
  static constexpr DType kType = Shape::kType;
  static constexpr int kLength = kChunkLength<kType>;
  static constexpr int kStep = Grid::kLanesInRow * kLength;
  static constexpr int kPasses = ceil_div(Shape::kSize, kStep);
  static constexpr bool kIsDirect = Shape::kTiles.copies_directly();

 public:
  HIPATTN_DEVICE RowGatherer(const KeyListArgs& list, int head_size)
      : k_(list.k), head_size_(head_size), is_whole_(list.has_whole_chunks) {}

  HIPATTN_DEVICE void begin(const KeyEntry* entries, [[maybe_unused]] const Tile& tile) {
    if (HIPATTN_RARELY(!is_whole_)) {
      if constexpr (kIsDirect) copy_elements(key_row(entries), tile);
      return;
    }
    const KeyEntry entry = entries[Grid::key()];
    const int first = Grid::lane() * kLength;
    const Element<kType>* row = static_cast<const Element<kType>*>(data_) + entry.offset;
    HIPATTN_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const int column = first + pass * kStep;
      if constexpr (!kIsDirect) {
        chunks_[pass] = *reinterpret_cast<const WordsInFlight*>(
            add_bytes(row, column < head_size_ ? column * element_bytes(kType) : 0));
      } else if (fits(pass, column)) {
        copy_async<kChunkBytes>(tile.row_major(Grid::key(), column), row + column,
                                entry.index != kSkipped && column < head_size_);
      }
    }
  }

  // A tile that `is_full` skips no key. It calls `fill(slot)` for the first kLandingSlots, between its
  // stores.
  template <class Fill>
  HIPATTN_DEVICE void land([[maybe_unused]] const KeyEntry* entries, [[maybe_unused]] bool is_full,
                           [[maybe_unused]] const Tile& tile, [[maybe_unused]] const Fill& fill) const {
    if constexpr (!kIsDirect) {
      HIPATTN_UNROLL
      for (int pass = 0; pass < kPasses; ++pass) {
        const int column = Grid::lane() * kLength + pass * kStep;
        if (fits(pass, column))
          bit_cast<Chunk<kType>>(chunks_[pass]).store(tile.row_major(Grid::key(), column));
        for_each_slot<0, kLandingSlots>([&](int slot) HIPATTN_LAMBDA {
          if (slot * kPasses / kLandingSlots == pass) fill(slot);
        });
      }
      if (!HIPATTN_RARELY(!is_whole_ || !is_full)) return;
      if (!is_whole_ || entries[Grid::key(recomputed(thread_index()))].index == kSkipped)
        copy_elements(key_row(entries), tile);
    }
  }

  // Fills the tile with the same keys' rows of a `v` that has no pages, and waits for them.
  static HIPATTN_DEVICE void copy_values(const SparseArgs& args, const Unit& unit, const KeyEntry* entries,
                                         const Tile& tile) {
    const int index = entries[Grid::key(recomputed(thread_index()))].index;
    const bool exists = index != kSkipped;
    const auto row = StridedRow<kType>::of(
        args.v, args.v.offset(unit.batch, exists ? index : 0, unit.key_head), exists ? args.value_size : 0);
    if (!StridedRow<kType>::are_whole(args.v, args.value_size)) return copy_elements(row, tile);
    constexpr int kInFlight = 2;
    const int thread = recomputed(thread_index());
    HIPATTN_NO_UNROLL
    for (int first = Grid::lane(thread) * kLength; first < Shape::kSize; first += kInFlight * kStep) {
      Chunk<kType> chunks[kInFlight];
      HIPATTN_UNROLL
      for (int c = 0; c < kInFlight; ++c) chunks[c] = row.template read<true>(first + c * kStep);
      HIPATTN_UNROLL
      for (int c = 0; c < kInFlight; ++c) {
        if (first + c * kStep < Shape::kSize)
          chunks[c].store(tile.row_major(Grid::key(thread), first + c * kStep));
      }
    }
  }

 private:
  static HIPATTN_DEVICE bool fits(int pass, int column) {
    return (pass + 1) * kStep <= Shape::kSize || column < Shape::kSize;
  }

  HIPATTN_DEVICE StridedRow<kType> key_row(const KeyEntry* entries) const {
    const KeyEntry entry = entries[Grid::key(recomputed(thread_index()))];
    return StridedRow<kType>::of(reread(k_), entry.offset, entry.index == kSkipped ? 0 : head_size_);
  }

  // A thread writes the chunks that it would have loaded, so this may follow their stores with no barrier.
  static HIPATTN_DEVICE void copy_elements(const StridedRow<kType>& row, const Tile& tile) {
    const int thread = recomputed(thread_index());
    HIPATTN_NO_UNROLL
    for (int column = Grid::lane(thread) * kLength; column < Shape::kSize; column += kStep) {
      HIPATTN_NO_UNROLL
      for (int half = column; half < column + kLength; half += kLength / 2)
        row.template read<false, kLength / 2>(half).store(tile.row_major(Grid::key(thread), half));
    }
  }

  const HeadsView& k_;
  const void* data_ = k_.data;
  int head_size_;
  bool is_whole_;
  WordsInFlight chunks_[kIsDirect ? 1 : kPasses] = {};
};

}  // namespace hipattn::kernels
