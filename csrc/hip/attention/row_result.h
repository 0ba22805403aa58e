// From a row's sums to its outputs: the sink, the log-sum-exp, and the rounding of `out`.
#pragma once

#include "hip/attention/softmax.h"

namespace hipattn::kernels {

struct RowResult {
  float factor;  // for the weighted sum of values
  float lse;
  SoftmaxState state;
};

// `gain` multiplies the output alone.
template <DType Type>
HIPATTN_DEVICE RowResult finish_row(RowSums sums, float logit_unit, const HeadsView& sinks, int head,
                                    float gain) {
  const float logit = sums.max * logit_unit;
  float total = sums.sum * kInverseWeightScale<Type>;
  float sink = -kInfinity, lead = -kInfinity, key_share = 1;
  if (sinks.data != nullptr) {
    // Count from the larger of the sink and the largest logit.
    sink = load_float(sinks.data, sinks.dtype, head * sinks.head_stride);
    lead = sink == -kInfinity ? sink : (sink - logit) * kLog2OfE;
    key_share = lead > 0 ? fast_exp2(-lead) : 1;
    total = fused_multiply_add(total, key_share, lead > 0 ? 1 : fast_exp2(lead));
  }
  if (sums.sum == 0) return {0, sink, {0, kInfinity}};

  const float log2_total = precise_log2(total);
  return {key_share * kInverseWeightScale<Type> / total * gain,
          fused_multiply_add(log2_total, kLogOf2, lead > 0 ? sink : logit),
          {sums.max, log2_total + larger(lead, 0)}};
}

template <DType Type>
HIPATTN_DEVICE RowResult finish_row(const AttentionArgs& args, RowSums sums, int head) {
  return finish_row<Type>(sums, args.logit_unit(), args.sinks, head, args.dropout.keep_scale);
}

HIPATTN_DEVICE void store_row_result(const ForwardArgs& args, int batch, int position, int head,
                                     const RowResult& result) {
  static_cast<float*>(args.lse.data)[args.lse.offset(batch, position, head)] = result.lse;
  if (args.softmax_state != nullptr) {
    args.softmax_state[batch * args.state_batch_stride + args.inputs.row_index(0, position, head)] =
        result.state;
  }
}

// What rounding takes from `value`. Backward adds it back, because `rowsum(dO * O)` needs the unrounded O.
template <DType Type>
HIPATTN_DEVICE float rounding_residual(float value) {
  return value - to_float<Type>(from_float<Type>(value));
}

// Finishes 4 columns of a row, and with the first ones the row's other results.
template <DType Type>
HIPATTN_DEVICE void store_finished_columns(const ForwardArgs& args, int batch, int position, int head,
                                           int column, RowSums sums, float (&values)[4]) {
  const RowResult result = finish_row<Type>(args.inputs, sums, head);
  if (column == 0) store_row_result(args, batch, position, head, result);

  const auto store = [&](void* data) HIPATTN_LAMBDA {
    round_run<Type, 4>(values).store_in_row(
        static_cast<Element<Type>*>(data) + args.out.offset(batch, position, head), column,
        args.inputs.value_size, args.out.access == Access::chunks);
  };
  for (float& value : values) value = sums.sum == 0 ? 0 : value * result.factor;
  store(args.out.data);
  if (args.out_residual == nullptr) return;
  for (float& value : values) value = rounding_residual<Type>(value);
  store(args.out_residual);
}

}  // namespace hipattn::kernels
