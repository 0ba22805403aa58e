// Merges the splits of sparse attention's lists, in a fixed order. Path, size and variant mean nothing to it.
//
// A workgroup takes one query row, and a thread 4 of its columns. It uses no LDS.
#pragma once

#include "hip/sparse/row_output.h"

namespace hipattn::kernels {

template <DType Type, KernelPath, int, int>
struct SparseMerge {
  using Args = SparseForwardArgs;
  static constexpr int kThreads = kSparseMergeThreads;
  static constexpr int kWorkgroupsPerCu = 8;

  static HIPATTN_DEVICE void run(const Args& args, unsigned workgroup, char* /*lds*/) {
    const SparseArgs& inputs = args.inputs;
    const auto row = static_cast<int>(workgroup % inputs.unit_rows);
    auto list = static_cast<int>(workgroup / inputs.unit_rows);
    const int key_head = inputs.key_heads.take_from(list);
    const SequencePieces pieces = args.sequence_pieces != nullptr
                                      ? args.sequence_pieces[list]
                                      : SequencePieces{list * args.splits.value, args.splits.value};
    if (pieces.count == 1) return;
    const auto index_of = [&](int split) HIPATTN_LAMBDA {
      return partial_row(inputs, pieces.first + split, key_head, row);
    };

    SparseRowSums total{{kLowest, 0}, -kInfinity};
    for (int split = lane_index(); split < pieces.count; split += kWaveSize) {
      const SparseRowSums part = args.partial_sums[index_of(split)];
      total.sums.max = larger(total.sums.max, part.sums.max);
      total.largest_logit = larger(total.largest_logit, part.largest_logit);
    }
    total.sums.max = reduce_lanes<1, kWaveSize>(total.sums.max, Larger{});
    total.largest_logit = reduce_lanes<1, kWaveSize>(total.largest_logit, Larger{});

    const int column = 4 * thread_index();
    float sums[4] = {};
    for (int split = 0; split < pieces.count; ++split) {
      const RowSums part = args.partial_sums[index_of(split)].sums;
      Chunk<DType::f32> run{};
      if (column < inputs.value_size)
        run = run.load(reinterpret_cast<const uint32_t*>(args.partial_out) +
                       index_of(split) * args.partial_pitch + column);
      const float share = fast_exp2((part.max - total.sums.max) * kLog2OfE);
      total.sums.sum = fused_multiply_add(part.sum, share, total.sums.sum);
      HIPATTN_UNROLL
      for (int e = 0; e < 4; ++e) sums[e] = fused_multiply_add(bit_cast<float>(run[e]), share, sums[e]);
    }
    const Unit unit = unit_of(inputs, list, key_head, row);
    const UnitRow own = unit.at(inputs, 0);
    const float factor = finish_sparse_row<Type>(args, unit, own, total, column == 0);
    store_sparse_columns<Type>(args, unit.offset_in(args.out, own), column, factor, sums);
  }
};

}  // namespace hipattn::kernels
