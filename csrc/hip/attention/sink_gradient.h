// The gradient of the sinks. Its template arguments mean nothing to it.
//
// A workgroup takes one head, and sums over its rows in a fixed order.
//
//   LDS    one float for each wavefront
#pragma once

#include "hip/attention/backward_tiles.h"
#include "hip/tile/elements.h"

namespace hipattn::kernels {

// For a row that sees a key.
HIPATTN_DEVICE float sink_probability(const AttentionArgs& args, const RowTerms& terms, float sink) {
  const float lead = (sink - terms.max * args.logit_unit()) * kLog2OfE;
  // With such a lead the sink has it all. log2_sum then holds the forward's rounding of the lead, which can
  // be far from this one where the compiler fuses other operations.
  constexpr float kWholeLead = 64;
  return lead > kWholeLead ? 1 : fast_exp2(min_of(0.0F, lead - terms.log2_sum));
}

HIPATTN_DEVICE float grad_lse_at(const BackwardArgs& args, int batch, int position, int head) {
  const HeadsView& view = args.grad_lse;
  return view.data == nullptr ? 0 : static_cast<const float*>(view.data)[view.offset(batch, position, head)];
}

// The sum of a row's score gradients, if it sees a key. A bias on the whole row moves only its log-sum-exp
// and its sink's share.
HIPATTN_DEVICE float whole_row_gradient(const BackwardArgs& args, const RowTerms& terms, int batch,
                                        int position, int head) {
  float sum = grad_lse_at(args, batch, position, head);
  if (const HeadsView& sinks = args.inputs.sinks; sinks.data != nullptr) {
    const float sink = load_float(sinks.data, sinks.dtype, head * sinks.head_stride);
    sum += terms.delta * sink_probability(args.inputs, terms, sink);
  }
  return sum;
}

template <DType, KernelPath, int, int>
struct AttentionSinkGradient {
  using Args = BackwardArgs;
  static constexpr int kThreads = kSinkThreads;
  static constexpr int kWorkgroupsPerCu = 1;
  static constexpr int kLdsBytes = kThreads / kWaveSize * sizeof(float);

  static HIPATTN_DEVICE void run(const Args& args, unsigned workgroup, char* lds) {
    const AttentionArgs& inputs = args.inputs;
    const auto head = static_cast<int>(workgroup);
    const int positions = inputs.batch.query_capacity;
    const float sink = load_float(inputs.sinks.data, inputs.sinks.dtype, head * inputs.sinks.head_stride);
    float sum = 0;
    for (int token = thread_index(); token < args.rows / inputs.heads && sink != -kInfinity;
         token += kThreads) {
      sum += from_row(args, sink, token / positions, token % positions, head);
    }

    auto* wave_sums = reinterpret_cast<float*>(lds);
    sum = reduce_lanes<1, kWaveSize>(sum, Plus{});
    if (lane_index() == 0) wave_sums[thread_index() / kWaveSize] = sum;
    workgroup_sync();
    if (thread_index() != 0) return;
    for (int wave = 1; wave < kThreads / kWaveSize; ++wave) sum += wave_sums[wave];
    store_float(args.grad_sinks.data, args.grad_sinks.dtype, head * args.grad_sinks.head_stride, sum);
  }

 private:
  static HIPATTN_DEVICE float from_row(const Args& args, float sink, int batch, int position, int head) {
    const RowTerms terms = args.row_terms[args.inputs.row_index(batch, position, head)];
    if (terms.log2_sum != kInfinity) return -terms.delta * sink_probability(args.inputs, terms, sink);
    // With no key, the log-sum-exp is the sink itself.
    return grad_lse_at(args, batch, position, head);
  }
};

}  // namespace hipattn::kernels
