// From a row's sums to the forward's outputs, in the main kernel and in the merge.
#pragma once

#include "hip/attention/row_result.h"
#include "hip/sparse/unit.h"

namespace hipattn::kernels {

// Returns the factor for the row's sums. With `stores`, it writes all the row's results but `out`.
template <DType Type>
HIPATTN_DEVICE float finish_sparse_row(const SparseForwardArgs& args, const Unit& unit, const UnitRow& row,
                                       const SparseRowSums& total, bool stores) {
  const RowResult result = finish_row<Type>(total.sums, 1, args.inputs.sinks, row.head, 1);
  if (!stores) return result.factor;
  float lse = result.lse;
  if (args.has_flash_mla_lse)
    lse = total.sums.sum == 0 ? kInfinity : finish_row<Type>(total.sums, 1, HeadsView{}, 0, 1).lse;
  static_cast<float*>(args.lse.data)[unit.offset_in(args.lse, row)] = lse;
  if (args.max_logits.data != nullptr) {
    static_cast<float*>(args.max_logits.data)[unit.offset_in(args.max_logits, row)] =
        total.sums.sum >= 0 ? total.largest_logit : kNaN;
  }
  if (args.softmax_state != nullptr) args.softmax_state[unit.index_of(args.inputs, row)] = result.state;
  return result.factor;
}

// `offset` leads to the row in `out`. A `Whole` run is aligned, and lies within the row.
template <DType Type, bool Whole = false, int Length>
HIPATTN_DEVICE void store_sparse_columns(const SparseForwardArgs& args, int64_t offset, int column,
                                         float factor, const float (&sums)[Length]) {
  float values[Length];
  const auto store = [&](void* data) HIPATTN_LAMBDA {
    const auto run = round_run<Type, Length>(values);
    Element<Type>* row = static_cast<Element<Type>*>(data) + offset;
    if constexpr (Whole) {
      run.store(row + column);
    } else {
      run.store_in_row(row, column, args.inputs.value_size, args.out.access == Access::chunks);
    }
  };
  HIPATTN_UNROLL
  for (int e = 0; e < Length; ++e) values[e] = factor == 0 ? 0 : sums[e] * factor;
  store(args.out.data);
  if (args.out_residual == nullptr) return;
  for (float& value : values) value = rounding_residual<Type>(value);
  store(args.out_residual);
}

HIPATTN_DEVICE int64_t partial_row(const SparseArgs& args, int piece, int key_head, int row) {
  return (int64_t{piece} * args.key_heads.value + key_head) * args.unit_rows + row;
}

}  // namespace hipattn::kernels
