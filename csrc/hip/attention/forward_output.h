// Stores a wave's rows at the end of the forward kernel: finished, or as one split's part for the merge
// kernel.
#pragma once

#include "hip/attention/query_tile.h"
#include "hip/attention/row_result.h"
#include "hip/tile/store_rows.h"

namespace hipattn::kernels {

template <DType Type, class Queries, class Softmax, class Out>
HIPATTN_DEVICE void store_finished(const ForwardArgs& args, const Queries& queries, int first_row,
                                   int first_value, const Softmax& softmax, Out& out) {
  const Tokens& tokens = queries.sequence().queries;
  HIPATTN_UNROLL
  for (int r = 0; r < Out::kRowSlots; ++r) {
    const int row = first_row + Out::row(r);
    const QueryRow query = queries.at(row);
    RowSums sums = softmax.total(r);
    if (row >= queries.real_rows()) sums.sum = 0;
    const RowResult result = finish_row<Type>(args.inputs, sums, query.head);
    HIPATTN_UNROLL
    for (int c = 0; c < Out::kColumnSlots; ++c)
      out.at[r][c] = sums.sum == 0 ? 0 : out.at[r][c] * result.factor;
    if (row < queries.written_rows() && first_value == 0 && Out::leads_row()) {
      store_row_result(args, tokens.batch, tokens.first + query.position, query.head, result);
    }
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
                                  int first_value, int split, const Softmax& softmax, const Out& out) {
  const Tokens& tokens = queries.sequence().queries;
  float* addresses[Out::kRowSlots];
  HIPATTN_UNROLL
  for (int r = 0; r < Out::kRowSlots; ++r) {
    const int row = first_row + Out::row(r);
    const QueryRow query = queries.at(row);
    const int64_t token =
        int64_t{tokens.batch} * args.inputs.batch.query_capacity + tokens.first + query.position;
    const int64_t index = int64_t{split} * args.partial_rows + token * args.inputs.heads + query.head;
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
