// Adds up the tokens' terms of the sinks' gradient, in a fixed order. Its template arguments mean nothing to
// it.
//
// A workgroup takes one head, and its threads the tokens in turn.
//
//   LDS    floats [wavefronts]
#pragma once

#include "hip/sparse/backward_args.h"
#include "hip/tile/elements.h"

namespace hipattn::kernels {

template <DType, KernelPath, int, int>
struct SparseSinkGradient {
  using Args = SparseBackwardArgs;
  static constexpr int kThreads = kSparseSinkThreads;
  static constexpr int kWorkgroupsPerCu = 1;
  static constexpr int kLdsBytes = kSparseSinkLdsBytes;

  static HIPATTN_DEVICE void run(const Args& args, unsigned head, char* lds) {
    float sum = 0;
    for (int token = thread_index(); token < args.inputs.batch * args.inputs.tokens; token += kThreads)
      sum += args.sink_terms[int64_t{token} * args.inputs.heads + head];
    auto* of_waves = reinterpret_cast<float*>(lds);
    sum = reduce_lanes<1, kWaveSize>(sum, Plus{});
    if (lane_index() == 0) of_waves[thread_index() / kWaveSize] = sum;
    workgroup_sync();
    if (thread_index() != 0) return;
    for (int wave = 1; wave < kThreads / kWaveSize; ++wave) sum += of_waves[wave];
    store_float(args.grad_sinks.data, args.grad_sinks.dtype, head * args.grad_sinks.head_stride, sum);
  }
};

}  // namespace hipattn::kernels
