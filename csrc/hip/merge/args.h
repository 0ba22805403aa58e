// What the host passes to the merge's kernel. hipattn/merge.h says what the tensors mean.
#pragma once

#include "hip/tile/divisor.h"
#include "hip/tile/layout.h"

namespace hipattn::kernels {

inline constexpr int kMergePartsThreads = 256;
inline constexpr int kMergePartsColumns = 8;  // of a thread

struct MergedRow {
  int batch, token, head;
};

// An out, or an lse, which has one column.
struct MergedTensor {
  void* data;
  int64_t batch_stride, token_stride, head_stride, column_stride;
  DType dtype;
  bool is_aligned;  // rows are contiguous and start on 16-byte boundaries

  template <class Value>
  constexpr Value* row(MergedRow at) const {
    return static_cast<Value*>(data) + at.batch * batch_stride + at.token * token_stride +
           at.head * head_stride;
  }
};

// Rows are counted in the order [batch, token, head].
struct MergePartsArgs {
  MergedTensor out_a, out_b, out;
  MergedTensor lse_a, lse_b, lse;
  int rows, columns;
  Divisor heads, tokens;
  int row_shift;       // a row takes 2^row_shift threads of a workgroup
  Divisor row_pieces;  // the workgroups that share a row, if it is too long for one

  constexpr int rows_per_workgroup() const { return kMergePartsThreads >> row_shift; }
};

}  // namespace hipattn::kernels
