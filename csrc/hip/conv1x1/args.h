// The kernels' arguments. A 1x1 convolution and its gradients are all one GEMM:
//
//   out(row, column) = bias + the sum over d of left(row, d) * right(column, d)
//
// where each of the three indices counts either channels, or the pixels of the whole batch.
#pragma once

#include "hip/tile/divisor.h"
#include "hipattn/types.h"

namespace hipattn::kernels {

// Every `period` pixels, as at the end of an image's row, the address moves by `bytes` more.
struct Jump {
  Divisor period;
  int64_t bytes = 0;
};

inline constexpr int kJumps = 3;

enum class Index : int { neither, outer, inner };

// Where an operand's offsets are not linear, which strided_loader.h must know. A line is a run along the
// minor index.
enum class Walk : int {
  even,
  uneven_tiles,  // jumps along the depth, which is minor
  uneven_lines,  // jumps along the index that is not minor, or a stride there that 32 bits can't hold
};

// A tensor as a matrix. An operand's inner index is the depth, and the output's is the column. Strides and
// offsets count bytes.
struct StridedMatrix {
  char* data;
  int64_t outer_stride, inner_stride;
  uint32_t line_stride;  // of the index that is not minor
  Index minor;           // the index that neighbouring lanes follow
  int vector_bytes;      // it runs in aligned vectors of this size: 16, 8, or one element
  Index jumping;         // the index that the jumps apply to
  Walk walk;
  Jump jumps[kJumps];

  constexpr int64_t linear_offset(int outer, int inner) const {
    return static_cast<uint32_t>(outer) * outer_stride + static_cast<uint32_t>(inner) * inner_stride;
  }
  constexpr int64_t jumps_before(int index) const {
    int64_t sum = 0;
    for (const Jump& jump : jumps) sum += static_cast<uint32_t>(jump.period.quotient(index)) * jump.bytes;
    return sum;
  }
  constexpr int64_t offset(int outer, int inner) const {
    return linear_offset(outer, inner) + jumps_before(jumping == Index::outer ? outer : inner);
  }
};

struct GemmArgs {
  StridedMatrix left, right, out;
  int rows, columns, depth;

  const void* bias;  // may be null
  int64_t bias_stride;
  Index bias_index;  // of `out`

  // A workgroup's index counts the tiles of one side, then those of the other, then splits of the depth.
  Divisor fast_tiles, slow_tiles;
  unsigned swizzled_workgroups;  // those that make whole rounds, in which each XCD takes one slow tile
  bool rows_are_fast;
  int split_depth;

  // If not null, each split writes here in place of `out`: fp32 [splits, rows, partial_pitch]. Behind the
  // columns, at `row_sum_column` unless that is negative, stands the sum of each row of `left`.
  float* partials;
  int partial_pitch;
  int row_sum_column;

  Divisor xcds;

  // A persistent workgroup's next tile lies this much further along the pixels, and 0 along the filters. The
  // pipelined kernel's other workgroups have steps that pass the end.
  int row_step, column_step;
};

// Adds up the partials into the weight's and the bias's gradient.
struct MergeArgs {
  const float* partials;
  int splits, rows, columns, row_sum_column;
  Divisor partial_pitch;
  int split_lanes_log2;  // this many threads share an element's splits

  DType dtype;
  void* out;
  int64_t row_stride, column_stride;
  void* row_sums;
  int64_t row_sum_stride;
};

inline constexpr int kGemmMergeThreads = 256;
inline constexpr int kMergeLoadsInFlight = 8;

}  // namespace hipattn::kernels
