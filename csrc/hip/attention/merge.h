// Merges the forward kernel's KV splits, in a fixed order. `IsListed` is 1 for a call with a work list. Path
// and size mean nothing to it.
//
// A wavefront takes kMergeColumns columns of one row: 8 lanes across them with 4 each, and the rest across
// the splits. With a work list, a workgroup stands for a piece and a key head, and those of a sequence share
// its rows. If that has few splits, 32 lanes go across. It uses no LDS.
#pragma once

#include "hip/arch/early_start.h"
#include "hip/attention/forward_tiles.h"
#include "hip/attention/row_result.h"

namespace hipattn::kernels {

template <DType Type, KernelPath, int, int IsListed>
struct AttentionMerge {
  using Args = ForwardArgs;
  static constexpr int kThreads = kMergeThreads;
  static constexpr int kWorkgroupsPerCu = 12;  // so that most calls need one round

  static HIPATTN_DEVICE void run(const Args& args, unsigned workgroup, char* /*lds*/) {
    await_previous_kernel();
    const auto index = static_cast<int>(workgroup);
    if constexpr (IsListed == 0) {
      const Rows all{0, args.partial_rows, args.kv_splits.value, 0, 0};
      const int unit = index * kWaves + wave_index();
      if (unit < units<kMergeColumns>(args, all)) merge<kMergeColumns>(args, all, unit);
    } else {
      merge_listed(args, index);
    }
  }

 private:
  static constexpr int kWaves = kThreads / kWaveSize;
  static constexpr int kLength = 4;

  static HIPATTN_DEVICE void merge_listed(const Args& args, int index) {
    const int key_head = args.key_heads.take_from(index);
    const int sequence = args.list.pieces[index].sequence;
    if (sequence < 0) return;
    const SequenceWork& work = args.list.sequences[sequence];
    if (work.splits.value == 1) return;
    const Tokens& tokens = work.sequence.queries;
    const Rows rows{work.first_partial, tokens.span * args.inputs.heads, work.splits.value, tokens.batch,
                    tokens.first};
    const int first = ((index - work.first_piece) * args.key_heads.value + key_head) * kWaves + wave_index();
    const int waves = work.pieces * args.key_heads.value * kWaves;
    if (rows.splits < 8) {
      merge_share<128>(args, rows, first, waves);
    } else {
      merge_share<kMergeColumns>(args, rows, first, waves);
    }
  }

  // Partial results [splits, count] from row `first`, for the queries from a batch and position on.
  struct Rows {
    int64_t first;
    int count, splits;
    int batch, position;
  };

  template <int Columns>
  static HIPATTN_DEVICE int units_in_row(const Args& args) {
    return max_of(1, ceil_div(args.inputs.value_size, Columns));
  }
  template <int Columns>
  static HIPATTN_DEVICE int units(const Args& args, const Rows& rows) {
    return rows.count * units_in_row<Columns>(args);
  }

  template <int Columns>
  static HIPATTN_DEVICE void merge_share(const Args& args, const Rows& rows, int first, int waves) {
    HIPATTN_NO_UNROLL
    for (int64_t unit = first; unit < units<Columns>(args, rows); unit += waves)
      merge<Columns>(args, rows, static_cast<int>(unit));
  }

  template <int Columns>
  static HIPATTN_DEVICE void merge(const Args& args, const Rows& rows, int unit) {
    constexpr int kLanesAcross = Columns / kLength;
    const AttentionArgs& inputs = args.inputs;
    const int row = unit / units_in_row<Columns>(args);
    const int column = unit % units_in_row<Columns>(args) * Columns + lane_index() % kLanesAcross * kLength;
    float values[kLength] = {};
    const RowSums sums = add_splits<kLanesAcross>(args, rows, row, column, values);
    if (lane_index() >= kLanesAcross) return;
    const int token = row / inputs.heads;
    store_finished_columns<Type>(args, rows.batch + token / inputs.batch.query_capacity,
                                 rows.position + token % inputs.batch.query_capacity, row % inputs.heads,
                                 column, sums, values);
  }

  template <int LanesAcross>
  static HIPATTN_DEVICE RowSums add_splits(const Args& args, const Rows& rows, int row, int column,
                                           float (&values)[kLength]) {
    constexpr int kLanesDown = kWaveSize / LanesAcross;
    const auto index_of = [&](int split)
                              HIPATTN_LAMBDA { return rows.first + int64_t{split} * rows.count + row; };
    RowSums sums{kLowest, 0};
    for (int split = lane_index(); split < rows.splits; split += kWaveSize)
      sums.max = larger(sums.max, args.partial_sums[index_of(split)].max);
    sums.max = reduce_lanes<1, kWaveSize>(sums.max, Larger{});

    const float unit = args.inputs.logit_unit() * kLog2OfE;
    for (int split = lane_index() / LanesAcross; split < rows.splits; split += kLanesDown) {
      const int64_t index = index_of(split);
      const RowSums part = args.partial_sums[index];
      Run<DType::f32, kLength> run{};
      if (column < args.partial_pitch)
        run = run.load(reinterpret_cast<const uint32_t*>(args.partial_out) + index * args.partial_pitch +
                       column);
      const float factor = fast_exp2((part.max - sums.max) * unit);
      sums.sum = fused_multiply_add(part.sum, factor, sums.sum);
      HIPATTN_UNROLL
      for (int e = 0; e < kLength; ++e)
        values[e] = fused_multiply_add(to_float<DType::f32>(run[e]), factor, values[e]);
    }
    for (float& value : values) value = reduce_lanes<LanesAcross, kLanesDown>(value, Plus{});
    return {sums.max, reduce_lanes<LanesAcross, kLanesDown>(sums.sum, Plus{})};
  }
};

}  // namespace hipattn::kernels
