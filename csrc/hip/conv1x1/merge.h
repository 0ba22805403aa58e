// The split-K reduction. It adds up the splits of the weight's and the bias's gradient, always in the same
// order. A workgroup takes some consecutive elements, and its threads form [split lanes][elements].
//
//   LDS   one fp32 sum for each thread
#pragma once

#include "hip/conv1x1/args.h"
#include "hip/tile/elements.h"

namespace hipattn::kernels {

// One kernel serves every type and path.
template <DType, KernelPath, int, int>
struct Conv1x1Merge {
  using Args = MergeArgs;
  static constexpr int kThreads = kGemmMergeThreads;
  static constexpr int kWorkgroupsPerCu = 4;
  static constexpr int kLdsBytes = kThreads * sizeof(float);

  static HIPATTN_DEVICE void run(const Args& args, unsigned workgroup, char* lds) {
    const int lanes = 1 << args.split_lanes_log2;
    const int width = kThreads >> args.split_lanes_log2;
    const int split_lane = (thread_index() << args.split_lanes_log2) / kThreads;
    const int element = static_cast<int>(workgroup) * width + thread_index() - split_lane * width;
    int row = element;
    const int column = args.partial_pitch.take_from(row);
    const bool exists = row < args.rows && (column < args.columns || column == args.row_sum_column);

    auto* sums = reinterpret_cast<float*>(lds) + thread_index();
    *sums = exists ? sum_splits(args, element, split_lane, lanes) : 0;
    workgroup_sync();
    if (!exists || split_lane != 0) return;
    float sum = 0;
    for (int lane = 0; lane < lanes; ++lane) sum += sums[lane * width];
    if (column < args.columns) {
      store_float(args.out, args.dtype, row * args.row_stride + column * args.column_stride, sum);
    } else {
      store_float(args.row_sums, args.dtype, row * args.row_sum_stride, sum);
    }
  }

 private:
  static HIPATTN_DEVICE float sum_splits(const Args& args, int element, int first, int step) {
    const int64_t split_stride = int64_t{args.rows} * args.partial_pitch.value;
    float sum = 0;
    for (int base = first; base < args.splits; base += kMergeLoadsInFlight * step) {
      float parts[kMergeLoadsInFlight];
      HIPATTN_UNROLL
      for (int i = 0; i < kMergeLoadsInFlight; ++i) {
        const int split = base + i * step;
        parts[i] = split < args.splits ? args.partials[split * split_stride + element] : 0;
      }
      HIPATTN_UNROLL
      for (const float part : parts) sum += part;
    }
    return sum;
  }
};

}  // namespace hipattn::kernels
