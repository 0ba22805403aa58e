// Fills an LdsTile from a source that can't be read in chunks. Neighbouring lanes go the way that memory
// does, and each has a batch of loads in flight before it stores the first.
#pragma once

#include "hip/arch/async_copy.h"
#include "hip/tile/elements.h"

namespace hipattn::kernels {

template <class Tile, int Threads>
class ElementCopy {
  static constexpr DType kType = Tile::kType;
  // Wide tiles belong to kernels that have no registers to spare.
  static constexpr int kInFlight = Tile::kColumns <= 64 && kCopiesDirectly ? 32 : 8;
  // NVIDIA's compiler waits for a load that stands under a branch, or that shares its register. So what lies
  // outside the source repeats a load from inside, and is zeroed afterwards.
  static constexpr bool kClamps = kFamily == Family::nvidia;
  using Held = Choose<kClamps, uint32_t, Element<kType>>;

 public:
  // Either direction copies any layout. A caller that has another way for contiguous rows needs only one.
  template <bool MayGoAlongRows = true, class Source>
  static HIPATTN_DEVICE void run(const Tile& tile, const Source& source, unsigned thread) {
    if (!MayGoAlongRows || source.access == Access::along_columns) {
      // A lane gathers chunks of one row, and stores them to banks that its neighbours' rows don't use.
      constexpr int kDown = min_of(Tile::kRows & -Tile::kRows, Threads);
      copy<kChunkLength<kType>, kDown>(tile, source, thread % kDown, thread / kDown);
    } else {
      constexpr int kLength = Chunk<kType>::kPerWord;
      constexpr int kWords = Tile::kColumns / kLength;
      constexpr int kAcross = min_of(kWords & -kWords, 32);
      copy<kLength, Threads / kAcross>(tile, source, thread / kAcross, thread % kAcross);
    }
  }

 private:
  // The threads form a grid of `Down` rows, which steps over the tile in runs of `Length`.
  template <int Length, int Down, class Source>
  static HIPATTN_DEVICE void copy(const Tile& tile, const Source& source, unsigned first_row,
                                  unsigned first_run) {
    constexpr int kColumnStep = Threads / Down * Length;
    constexpr int kRowSteps = ceil_div(Tile::kRows, Down);
    constexpr int kColumnSteps = ceil_div(Tile::kColumns, kColumnStep);
    constexpr int kRuns = max_of(1, kInFlight / Length);
    constexpr int kBatchRows = kRowSteps <= kRuns ? kRowSteps : min_of(kRowSteps & -kRowSteps, kRuns);
    constexpr int kBatchColumns = min_of(kColumnSteps & -kColumnSteps, kRuns / kBatchRows);
    const int rows = min_of(source.rows, Tile::kRows);
    const int columns = min_of(source.columns, Tile::kColumns);

    HIPATTN_NO_UNROLL
    for (auto column = static_cast<int>(first_run) * Length; column < Tile::kColumns;
         column += kBatchColumns * kColumnStep) {
      HIPATTN_NO_UNROLL
      for (auto row = static_cast<int>(first_row); row < Tile::kRows; row += kBatchRows * Down) {
        Held elements[kBatchRows][kBatchColumns][Length] = {};
        if (!kClamps || (rows > 0 && columns > 0)) {
          for_each_run<kBatchRows, kBatchColumns>([&](int r, int c) HIPATTN_LAMBDA {
            load(source, row + r * Down, rows, column + c * kColumnStep, columns, elements[r][c]);
          });
        }
        for_each_run<kBatchRows, kBatchColumns>([&](int r, int c) HIPATTN_LAMBDA {
          if (Tile::kRows % Down != 0 && row + r * Down >= Tile::kRows) return;
          if (Tile::kColumns % kColumnStep != 0 && column + c * kColumnStep >= Tile::kColumns) return;
          if constexpr (kClamps) {
            HIPATTN_UNROLL
            for (int e = 0; e < Length; ++e) {
              if (row + r * Down >= rows || column + c * kColumnStep + e >= columns) elements[r][c][e] = 0;
            }
          }
          store(tile, row + r * Down, column + c * kColumnStep, elements[r][c]);
        });
      }
    }
  }

  template <int Length, class Source>
  static HIPATTN_DEVICE void load(const Source& source, int row, int rows, int first, int columns,
                                  Held (&elements)[Length]) {
    const bool has_row = kClamps || row < rows;
    const Element<kType>* address =
        has_row ? source.row_address(kClamps ? min_of(row, rows - 1) : row) : nullptr;
    HIPATTN_UNROLL
    for (int e = 0; e < Length; ++e) {
      const int column = kClamps ? min_of(first + e, columns - 1) : first + e;
      if (kClamps || (has_row && column < columns))
        elements[e] = address[static_cast<unsigned>(column) * source.column_stride];
    }
  }

  template <int Rows, int Columns, class Visit>
  static HIPATTN_DEVICE void for_each_run(const Visit& visit) {
    HIPATTN_UNROLL
    for (int index = 0; index < Rows * Columns; ++index) visit(index / Columns, index % Columns);
  }

  template <int Length>
  static HIPATTN_DEVICE void store(const Tile& tile, int row, int column, const Held (&elements)[Length]) {
    if constexpr (Tile::kRowMajor) {
      Run<kType, Length> run{};
      HIPATTN_UNROLL
      for (int e = 0; e < Length; ++e) run.insert(e, elements[e]);
      run.store(tile.row_major(row, column));
    }
    if constexpr (Tile::kTransposed) {
      HIPATTN_UNROLL
      for (int e = 0; e < Length; ++e) *tile.transposed(row, column + e) = elements[e];
    }
  }
};

}  // namespace hipattn::kernels
