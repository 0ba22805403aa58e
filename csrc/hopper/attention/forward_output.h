// Finishes and stores a wave's 16 rows at the end of a tile.
#pragma once

#include "hip/attention/row_result.h"
#include "hopper/attention/staged_rows.h"

namespace hipattn::kernels {

template <DType Type, class Out, class Metadata>
class HopperOutput {
 public:
  HIPATTN_DEVICE HopperOutput(const ForwardArgs& args, const Metadata& metadata, int first_row, char* lds)
      : args_(args),
        metadata_(metadata),
        first_row_(first_row),
        rows_(metadata.written_rows - first_row),
        staged_(lds) {}

  template <class Softmax>
  HIPATTN_DEVICE void store(const Softmax& softmax, Out& out) const {
    if (rows_ <= 0) return;
    finish_rows(softmax, out);
    // A loop, so that the stores are compiled once.
    HIPATTN_NO_UNROLL
    for (void* data = args_.out.data;; data = args_.out_residual) {
      staged_.store(out, data, rows_, args_.inputs.value_size, args_.out.access == Access::chunks,
                    [&](int row) HIPATTN_LAMBDA { return metadata_.out_offsets[first_row_ + row]; });
      if (args_.out_residual == nullptr || data == args_.out_residual) break;
      out.for_each([](float& value, int, int) HIPATTN_LAMBDA { value = rounding_residual<Type>(value); });
    }
  }

 private:
  // Of the lanes that share two rows, the even ones finish the first and the odd ones the second.
  template <class Softmax>
  HIPATTN_DEVICE void finish_rows(const Softmax& softmax, Out& out) const {
    const bool is_odd = lane_index() % 2 != 0;
    const int row = Out::row(is_odd ? 1 : 0);
    const RowSums first = softmax.total(0);
    const RowSums second = softmax.total(1);
    RowSums sums = is_odd ? second : first;
    if (metadata_.is_invalid) sums.sum = kNaN;
    if (first_row_ + row >= metadata_.real_rows) sums.sum = 0;
    const QueryRow place = metadata_.places[first_row_ + row];
    const RowResult result = finish_row<Type>(args_.inputs, sums, place.head);
    if (row < rows_ && lane_index() % 4 < 2)
      store_row_result(args_, metadata_.batch, place.position, place.head, result);

    const auto for_rows = [&](float own, const auto& apply) HIPATTN_LAMBDA {
      const auto other = bit_cast<float>(exchange<1>(bit_cast<uint32_t>(own)));
      out.for_each([&](float& sum, int r, int)
                       HIPATTN_LAMBDA { apply(sum, is_odd == (r == 1) ? own : other); });
    };
    for_rows(result.factor, [](float& sum, float factor) HIPATTN_LAMBDA { sum *= factor; });
    if (any_lane(sums.sum == 0 && row < rows_))
      for_rows(sums.sum, [](float& sum, float total) HIPATTN_LAMBDA { sum = total == 0 ? 0 : sum; });
  }

  const ForwardArgs& args_;
  const Metadata& metadata_;
  int first_row_, rows_;
  StagedRows<Type> staged_;
};

}  // namespace hipattn::kernels
