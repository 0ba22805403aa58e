// Merges the forward kernel's KV splits, in a fixed order. Path, size and variant mean nothing to it.
//
// A wavefront takes kMergeColumns columns of one row: 8 lanes across them with 4 each, and the rest across
// the splits. It uses no LDS.
#pragma once

#include "hip/arch/early_start.h"
#include "hip/attention/forward_tiles.h"
#include "hip/attention/row_result.h"

namespace hipattn::kernels {

template <DType Type, KernelPath, int, int>
struct AttentionMerge {
  using Args = ForwardArgs;
  static constexpr int kThreads = kMergeThreads;
  static constexpr int kWorkgroupsPerCu = 1;

  static HIPATTN_DEVICE void run(const Args& args, unsigned workgroup, char* /*lds*/) {
    const AttentionArgs& inputs = args.inputs;
    const int waves_in_row = max_of(1, ceil_div(inputs.value_size, kMergeColumns));
    const int wave = static_cast<int>(workgroup) * (kThreads / kWaveSize) + wave_index();
    const int row = wave / waves_in_row;
    if (row >= args.partial_rows) return;
    const int column = wave % waves_in_row * kMergeColumns + lane_index() % kLanesAcross * kLength;

    await_previous_kernel();
    float values[kLength] = {};
    const RowSums sums = add_splits(args, row, column, values);
    if (lane_index() >= kLanesAcross) return;

    const int head = row % inputs.heads;
    const int position = row / inputs.heads % inputs.batch.query_capacity;
    const int batch = row / inputs.heads / inputs.batch.query_capacity;
    const RowResult result = finish_row<Type>(inputs, sums, head);
    if (column == 0) store_row_result(args, batch, position, head, result);

    const auto store = [&](void* data) HIPATTN_LAMBDA {
      round_run<Type, kLength>(values).store_in_row(
          static_cast<Element<Type>*>(data) + args.out.offset(batch, position, head), column,
          inputs.value_size, args.out.access == Access::chunks);
    };
    for (float& value : values) value = sums.sum == 0 ? 0 : value * result.factor;
    store(args.out.data);
    if (args.out_residual == nullptr) return;
    for (float& value : values) value = rounding_residual<Type>(value);
    store(args.out_residual);
  }

 private:
  static constexpr int kLength = 4;
  static constexpr int kLanesAcross = kMergeColumns / kLength;
  static constexpr int kLanesDown = kWaveSize / kLanesAcross;

  static HIPATTN_DEVICE RowSums add_splits(const Args& args, int row, int column, float (&values)[kLength]) {
    const int splits = args.kv_splits.value;
    RowSums sums{kLowest, 0};
    for (int split = lane_index(); split < splits; split += kWaveSize) {
      sums.max = larger(sums.max, args.partial_sums[int64_t{split} * args.partial_rows + row].max);
    }
    sums.max = reduce_lanes<1, kWaveSize>(sums.max, Larger{});

    const float unit = args.inputs.logit_unit() * kLog2OfE;
    for (int split = lane_index() / kLanesAcross; split < splits; split += kLanesDown) {
      const int64_t index = int64_t{split} * args.partial_rows + row;
      const RowSums part = args.partial_sums[index];
      Run<DType::f32, kLength> run{};
      if (column < args.partial_pitch) {
        run = run.load(reinterpret_cast<const uint32_t*>(args.partial_out) + index * args.partial_pitch +
                       column);
      }
      const float factor = fast_exp2((part.max - sums.max) * unit);
      sums.sum = fused_multiply_add(part.sum, factor, sums.sum);
      HIPATTN_UNROLL
      for (int e = 0; e < kLength; ++e)
        values[e] = fused_multiply_add(to_float<DType::f32>(run[e]), factor, values[e]);
    }
    for (float& value : values) value = reduce_lanes<kLanesAcross, kLanesDown>(value, Plus{});
    return {sums.max, reduce_lanes<kLanesAcross, kLanesDown>(sums.sum, Plus{})};
  }
};

}  // namespace hipattn::kernels
