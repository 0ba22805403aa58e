// Stores a wave's 16 rows in contiguous rows of global memory. They pass through the wave's own LDS, a panel
// at a time, so that neighbouring lanes write neighbouring bytes whatever the alignment.
#pragma once

#include "hopper/arch/memory.h"
#include "hopper/attention/tiles.h"
#include "hopper/common/warpgroup_product.h"

namespace hipattn::kernels {

template <DType Type>
class StagedRows {
  static constexpr int kPanel = kPanelColumns<Type>;
  static constexpr int kLength = kChunkLength<Type>;
  using Staged = WgmmaTile<Type, 16, kPanel>;
  static_assert(Staged::kBytes == kStagedRowsBytes);

 public:
  HIPATTN_DEVICE explicit StagedRows(char* lds) : staged_(lds) {}

  // Stores the first `rows` rows and `columns` columns. `offset_of(row)` leads to a row's first element, and
  // the whole wave calls it.
  template <class Sums, class OffsetOf>
  HIPATTN_DEVICE void store(const Sums& sums, void* data, int rows, int columns, bool aligned,
                            const OffsetOf& offset_of) const {
    HIPATTN_UNROLL
    for (int column = 0; column < Sums::kColumns; column += kPanel) {
      if (column > 0 && column >= columns) break;
      stage(sums, column);
      Element<Type>* first = static_cast<Element<Type>*>(data) + column;
      if (HIPATTN_RARELY(!aligned || columns % kLength != 0)) {
        copy_elements(first, rows, columns - column, offset_of);
      } else {
        copy_chunks(first, rows, columns - column, offset_of);
      }
    }
  }

 private:
  template <class Sums>
  HIPATTN_DEVICE void stage(const Sums& sums, int first_column) const {
    const int lane = recomputed(lane_index());
    wave_sync();
    HIPATTN_UNROLL
    for (int column = 0; column < min_of(kPanel, Sums::kColumns); column += 16) {
      store_matrices<false>(lds_address(staged_.row_major(lane & 15, column + (lane >> 4) * kLength)),
                            MatrixAtom<Type>::left_from(sums, 0, (first_column + column) / 16).word);
    }
    wave_sync();
  }

  template <class OffsetOf>
  HIPATTN_DEVICE void copy_chunks(Element<Type>* data, int rows, int columns,
                                  const OffsetOf& offset_of) const {
    constexpr unsigned kAcross = kPanel / kLength;
    const auto lane = static_cast<unsigned>(recomputed(lane_index()));
    const auto column = static_cast<int>(lane % kAcross) * kLength;
    HIPATTN_UNROLL
    for (int skipped = 0; skipped < 16; skipped += kWaveSize / kAcross) {
      const int row = skipped + static_cast<int>(lane / kAcross);
      const auto chunk = Chunk<Type>::load(staged_.row_major(row, column));
      Element<Type>* to = data + offset_of(row) + column;
      if (row < rows && column < columns) chunk.store(to);
    }
  }

  template <class OffsetOf>
  HIPATTN_DEVICE void copy_elements(Element<Type>* data, int rows, int columns,
                                    const OffsetOf& offset_of) const {
    constexpr int kInFlight = 4;
    const int lane = recomputed(lane_index());
    HIPATTN_NO_UNROLL
    for (int first = 0; first < 16; first += kInFlight) {
      HIPATTN_UNROLL
      for (int row = first; row < first + kInFlight; ++row) {
        Element<Type>* to = data + offset_of(row) + lane;
        HIPATTN_UNROLL
        for (int column = 0; column < kPanel; column += kWaveSize) {
          const Element<Type> element = *staged_.row_major(row, column + lane);
          if (row < rows && column + lane < columns) to[column] = element;
        }
      }
    }
  }

  Staged staged_;
};

}  // namespace hipattn::kernels
