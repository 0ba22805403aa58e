// Stores a wavefront's rows at the end of the forward kernel: finished, or as one split's part for the merge
// kernel.
#pragma once

#include "hip/attention/forward_place.h"
#include "hip/attention/row_result.h"
#include "hip/tile/store_rows.h"

namespace hipattn::kernels {

template <DType Type, class Queries, class Softmax, class Out>
HIPATTN_DEVICE void store_finished(const ForwardArgs& args, const Queries& queries, int first_row,
                                   int first_value, const Softmax& softmax, Out& out) {
  const Tokens& tokens = queries.sequence().queries;
  RowSums totals[Out::kRowSlots];
  HIPATTN_UNROLL
  for (int r = 0; r < Out::kRowSlots; ++r) {
    totals[r] = softmax.total(r);
    if (first_row + Out::row(r) >= queries.real_rows()) totals[r].sum = 0;
  }

  // The lanes of a row hold the same totals, so each finishes just one of their row slots.
  static_assert(Out::kRowSlots <= Out::kLanesPerRow);
  const int slot = Out::lane_in_row() % Out::kRowSlots;
  RowSums own = totals[0];
  HIPATTN_UNROLL
  for (int r = 1; r < Out::kRowSlots; ++r) {
    const RowSums other = totals[r];
    own = {r == slot ? other.max : own.max, r == slot ? other.sum : own.sum};
  }
  const int row = first_row + Out::row(slot);
  const QueryRow query = queries.at(row);
  const RowResult result = finish_row<Type>(args.inputs, own, query.head);
  if (row < queries.written_rows() && first_value == 0 && Out::lane_in_row() == slot)
    store_row_result(args, tokens.batch, tokens.first + query.position, query.head, result);

  HIPATTN_UNROLL
  for (int r = 0; r < Out::kRowSlots; ++r) {
    const float factor = Out::kRowSlots == 1
                             ? result.factor
                             : Out::reduce_row(Out::lane_in_row() == r ? result.factor : 0, Plus{});
    HIPATTN_UNROLL
    for (float& sum : out.at[r]) sum = totals[r].sum == 0 ? 0 : sum * factor;
  }
  // A loop, so that the stores are compiled once.
  HIPATTN_NO_UNROLL
  for (void* data = args.out.data;; data = args.out_residual) {
    store_rows<Type>(out, data, queries.written_rows() - first_row, args.inputs.value_size - first_value,
                     args.out.access == Access::chunks, [&](int row) HIPATTN_LAMBDA {
                       return queries.offset_in(args.out, first_row + row) + first_value;
                     });
    if (Type == DType::f32 || args.out_residual == nullptr || data == args.out_residual) break;
    out.for_each([](float& value, int, int) HIPATTN_LAMBDA { value = rounding_residual<Type>(value); });
  }
}

template <class Queries, class Softmax, class Out>
HIPATTN_DEVICE void store_partial(const ForwardArgs& args, const Queries& queries, int first_row,
                                  int first_value, const Split& split, const Softmax& softmax,
                                  const Out& out) {
  float* addresses[Out::kRowSlots];
  HIPATTN_UNROLL
  for (int r = 0; r < Out::kRowSlots; ++r) {
    const int row = first_row + Out::row(r);
    const QueryRow query = queries.at(row);
    const int64_t index = split.first_partial + int64_t{query.position} * args.inputs.heads + query.head;
    RowSums sums = softmax.total(r);
    if (row >= queries.real_rows()) sums = {kLowest, 0};
    if (row < queries.written_rows() && first_value == 0 && Out::leads_row()) args.partial_sums[index] = sums;
    addresses[r] = args.partial_out + index * args.partial_pitch + first_value;
  }
  out.template emit<DType::f32>([&](int r, int column, const auto& run) HIPATTN_LAMBDA {
    if (first_row + Out::row(r) < queries.written_rows() && first_value + column < args.partial_pitch) {
      run.store(reinterpret_cast<uint32_t*>(addresses[r] + column));
    }
  });
}

}  // namespace hipattn::kernels
