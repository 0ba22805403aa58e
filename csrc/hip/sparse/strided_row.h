// One row of a tensor with any strides. What lies past its end reads as 0, and is never touched.
#pragma once

#include "hip/attention/args.h"
#include "hip/tile/elements.h"

namespace hipattn::kernels {

template <DType Type>
struct StridedRow {
  const Element<Type>* data;
  int columns;  // 0 for a row that does not exist
  int64_t column_stride;

  static HIPATTN_DEVICE StridedRow of(const HeadsView& view, int64_t offset, int columns) {
    return {static_cast<const Element<Type>*>(view.data) + offset, columns, view.column_stride};
  }
  static HIPATTN_DEVICE bool are_whole(const HeadsView& view, int columns) {
    return view.access == Access::chunks && columns % kChunkLength<Type> == 0;
  }

  // `Whole` needs `are_whole`, and a column that is a multiple of the length.
  template <bool Whole, int Length = kChunkLength<Type>>
  HIPATTN_DEVICE Run<Type, Length> read(int column) const {
    Run<Type, Length> run{};
    if (column >= columns) return run;
    if constexpr (Whole) {
      run = run.load(data + column);
    } else {
      // With no branch between them, all the loads are in flight at once.
      HIPATTN_UNROLL
      for (int e = 0; e < Length; ++e) {
        const Element<Type> element = data[min_of(column + e, columns - 1) * column_stride];
        run.insert(e, column + e < columns ? element : 0);
      }
    }
    return run;
  }
};

}  // namespace hipattn::kernels
