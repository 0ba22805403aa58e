// One wavefront's Rows x Columns of fp32 sums. A lane holds every pairing of some rows with some columns:
// at[r][c] is the element at (row(r), column(c)), so masks and softmax are written once for every family.
#pragma once

#include "hip/tile/elements.h"

namespace hipattn::kernels {

template <class Product, int Rows, int Columns>
struct Accumulator {
  static constexpr int kRows = Rows;
  static constexpr int kColumns = Columns;
  static constexpr int kLanesPerRow = Product::kLanesPerRow;
  static constexpr int kRowSlots = Rows * Product::kLanesPerRow / kWaveSize;
  static constexpr int kColumnSlots = Columns / Product::kLanesPerRow;
  static_assert(Rows % 16 == 0 && Columns % 16 == 0);

  float at[kRowSlots][kColumnSlots];

  static HIPATTN_DEVICE int row(int slot) { return Product::row(slot); }
  static HIPATTN_DEVICE int column(int slot) { return Product::column(slot); }
  static HIPATTN_DEVICE int row_in_lane(int slot, int lane) { return Product::row(slot, lane); }
  static HIPATTN_DEVICE int column_in_lane(int slot, int lane) { return Product::column(slot, lane); }

  // The same in every lane.
  static HIPATTN_DEVICE int past_first_row(int slot) { return Product::row(slot, 0); }
  static HIPATTN_DEVICE int past_first_column(int slot) { return Product::column(slot, 0); }

  // Calls `visit(value, row_slot, column_slot)` with a reference to each of the lane's elements.
  template <class Visit>
  HIPATTN_DEVICE void for_each(const Visit& visit) {
    HIPATTN_UNROLL
    for (int r = 0; r < kRowSlots; ++r) {
      HIPATTN_UNROLL
      for (int c = 0; c < kColumnSlots; ++c) visit(at[r][c], r, c);
    }
  }

  // Rounds to `Out` and calls `visit(row_slot, column, run)`, with the longest runs that the layout allows.
  // The whole wavefront must call it.
  template <DType Out, class Visit>
  HIPATTN_DEVICE void emit(const Visit& visit) const {
    Product::template emit<Out>(*this, visit);
  }

  // Combines one value from each lane of a row, in all of them.
  template <class Combine>
  static HIPATTN_DEVICE float reduce_row(float value, const Combine& combine) {
    return reduce_lanes<Product::kFirstRowPeer, Product::kLanesPerRow>(value, combine);
  }

  // From 0 up to kLanesPerRow.
  static HIPATTN_DEVICE int lane_in_row() { return lane_index() / Product::kFirstRowPeer % kLanesPerRow; }
  // True in one lane of each row.
  static HIPATTN_DEVICE bool leads_row() { return column(0) == 0; }
};

}  // namespace hipattn::kernels
