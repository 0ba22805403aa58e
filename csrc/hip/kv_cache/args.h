// What the host passes to the append kernel. hipattn/kv_cache.h says what the options mean.
#pragma once

#include "hip/attention/args.h"

namespace hipattn::kernels {

inline constexpr int kAppendThreads = 256;

// [position, pair of columns]
struct AngleTable {
  const void* data;
  int64_t position_stride, pair_stride;
};

struct RotaryArgs {
  AngleTable cos, sin;
  DType dtype;
  int positions;
  bool interleaved;
  bool is_aligned;  // the tables' rows are contiguous and start on 16-byte boundaries
};

// Copies one tensor's rows, which are counted in the order [sequence, token, head].
struct RowCopy {
  HeadsView from, to;
  TableView<float> descale;  // [sequence, head], if `to` is fp8
  Divisor heads, tokens;
  int rows, columns;
  int rotated_columns;
  int position_step;  // from one token to the next: 1, or 0 for queries that share a position
  int row_shift;      // a row takes 2^row_shift threads
  bool writes_cache;
  unsigned first_workgroup;

  constexpr int rows_per_workgroup() const { return kAppendThreads >> row_shift; }
  constexpr int workgroups() const { return ceil_div(rows, rows_per_workgroup()); }
};

// A slot for each sequence, which then has one token.
struct SlotList {
  const void* data;
  int64_t stride;
  DType dtype;

  constexpr int64_t at(int index) const {
    return dtype == DType::i64 ? static_cast<const int64_t*>(data)[index * stride]
                               : static_cast<const int32_t*>(data)[index * stride];
  }
};

struct AppendArgs {
  RowCopy copies[3];  // q, k and v, in the order of their workgroups
  BatchArgs batch;
  SlotList
      slots;  // With these, `batch` gives only the page size, and the number of slots as its key capacity.
  RotaryArgs rotary;
};

}  // namespace hipattn::kernels
