// The classes of matrix_products.h, made of FMAs. Threads take the place of wavefronts.
#pragma once

#include "hip/sparse/row_gatherer.h"
#include "hip/sparse/score_tile.h"

namespace hipattn::kernels {

// A thread has one row, and every 16th run of 4 columns.
template <class Shape>
class ScalarHeldRows {
  static constexpr DType kType = Shape::kType;
  static constexpr int kStep = 4 * Shape::kParts;
  static constexpr int kRuns = Shape::kSize / kStep;
  static_assert(Shape::kRows * Shape::kParts == Shape::kThreads);

 public:
  static HIPATTN_DEVICE int first_row() { return static_cast<unsigned>(thread_index()) / Shape::kParts; }

  template <bool Whole, class RowAt>
  HIPATTN_DEVICE void load(const RowAt& row_at) {
    const StridedRow<kType> row = row_at(first_row());
    HIPATTN_UNROLL
    for (int index = 0; index < kRuns; ++index) {
      const auto run = row.template read<Whole, 4>(column(index));
      HIPATTN_UNROLL
      for (int e = 0; e < 4; ++e) held_[index][e] = to_float<kType>(run[e]);
    }
  }

  HIPATTN_DEVICE void multiply(const KeyTile<Shape>& tile, char* lds) const {
    HIPATTN_NO_UNROLL
    for (int key = 0; key < Shape::kKeys; ++key) {
      float sums[4] = {};
      HIPATTN_UNROLL
      for (int index = 0; index < kRuns; ++index) {
        const auto run = Run<kType, 4>::load(tile.row_major(key, column(index)));
        HIPATTN_UNROLL
        for (int e = 0; e < 4; ++e)
          sums[e] = fused_multiply_add(held_[index][e], to_float<kType>(run[e]), sums[e]);
      }
      *score_at<Shape>(lds, part(), first_row(), key) =
          bit_cast<uint32_t>((sums[0] + sums[1]) + (sums[2] + sums[3]));
    }
  }

 private:
  static HIPATTN_DEVICE int part() { return static_cast<unsigned>(thread_index()) % Shape::kParts; }
  static HIPATTN_DEVICE int column(int index) { return 4 * part() + index * kStep; }

  float held_[kRuns][4];
};

// A thread has 4 columns of a few rows.
template <class Shape>
class ScalarColumnSums {
  static constexpr DType kType = Shape::kType;
  static constexpr int kAcross = Shape::kColumns / 4;
  static constexpr int kDown = kAcross > 128 ? 1 : kAcross > 64 ? 2 : 4;
  static constexpr int kRows = Shape::kWeightRows / kDown;
  static_assert(kAcross * kDown <= Shape::kThreads);

 public:
  HIPATTN_DEVICE void read_columns(const KeyTile<Shape>& tile) {
    HIPATTN_UNROLL
    for (int key = 0; key < Shape::kKeys; ++key)
      columns_[key] = Run<kType, 4>::load(tile.row_major(key, column()));
  }

  // Each tile is summed apart, because the rounding error of one chain grows with its length.
  template <bool>
  HIPATTN_DEVICE void add(const WeightsTile<Shape>& weights) {
    HIPATTN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      float sums[4] = {};
      HIPATTN_UNROLL
      for (int first = 0; first < Shape::kKeys; first += 4) {
        const auto four = Chunk<DType::f32>::load(weights.row_major(first_row() + r, first));
        HIPATTN_UNROLL
        for (int index = 0; index < 16; ++index) {
          const int key = index / 4, e = index % 4;
          sums[e] = fused_multiply_add(bit_cast<float>(four[key]), to_float<kType>(columns_[first + key][e]),
                                       sums[e]);
        }
      }
      HIPATTN_UNROLL
      for (int e = 0; e < 4; ++e) sums_[r][e] += sums[e];
      end_batch_of_loads();
    }
  }

  static HIPATTN_DEVICE void add_deferred(int /*slot*/) {}

  template <class Visit>
  HIPATTN_DEVICE void for_each(const Visit& visit) {
    HIPATTN_UNROLL
    for (int index = 0; index < 4 * kRows; ++index)
      visit(sums_[index / 4][index % 4], first_row() + index / 4);
  }

  template <int Longest = 4, class Visit>
  HIPATTN_DEVICE void emit(const Visit& visit) {
    if (thread_index() >= kAcross * kDown) return;
    HIPATTN_UNROLL
    for (int r = 0; r < kRows; ++r) visit(first_row() + r)(column(), sums_[r]);
  }

 private:
  static HIPATTN_DEVICE int first_row() {
    return static_cast<unsigned>(thread_index()) / kAcross % kDown * kRows;
  }
  static HIPATTN_DEVICE int column() { return static_cast<unsigned>(thread_index()) % kAcross * 4; }

  Run<kType, 4> columns_[Shape::kKeys];
  float sums_[kRows][4] = {};
};

}  // namespace hipattn::kernels
