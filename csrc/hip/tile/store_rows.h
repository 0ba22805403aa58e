// Stores an accumulator in contiguous rows of global memory, which may lie anywhere.
#pragma once

#include "hip/tile/elements.h"

namespace hipattn::kernels {

// Stores the first `rows` rows and `columns` columns. `offset_of(row)` leads to a row's first element.
template <DType Type, class Sums, class OffsetOf>
HIPATTN_DEVICE void store_rows(const Sums& sums, void* data, int rows, int columns, bool aligned,
                               const OffsetOf& offset_of) {
  Element<Type>* addresses[Sums::kRowSlots];
  HIPATTN_UNROLL
  for (int r = 0; r < Sums::kRowSlots; ++r)
    addresses[r] = static_cast<Element<Type>*>(data) + offset_of(Sums::row(r));
  // Apart, so that the usual case is short and has no branch.
  if (aligned && columns % kChunkLength<Type> == 0) {
    sums.template emit<Type>([&](int r, int column, const auto& run) HIPATTN_LAMBDA {
      if (Sums::row(r) < rows && column < columns) run.store(addresses[r] + column);
    });
  } else {
    // Unrounded runs are the shortest, so neighbouring lanes store nearest to each other.
    sums.template emit<DType::f32>([&](int r, int column, const auto& run) HIPATTN_LAMBDA {
      HIPATTN_UNROLL
      for (int e = 0; e < run.kLength; ++e) {
        if (column + e < (Sums::row(r) < rows ? columns : 0))
          addresses[r][column + e] = from_float<Type>(bit_cast<float>(run[e]));
      }
    });
  }
}

}  // namespace hipattn::kernels
