// The checks of the merge's arguments, for the C++ API and the torch ops alike (see host/common/operand.h).
// Each throws InvalidArgument.
#pragma once

#include "host/common/operand.h"

namespace hipattn::host {

template <class Api>
void check_lse_of(const Operand<Api>& out, const Operand<Api>& lse) {
  // torch's float64 is the one float type that DType lacks.
  if (out.has_type(DType::f16) || out.has_type(DType::bf16) || out.has_type(DType::f32)) {
    lse.require_type(DType::f32);
  } else {
    lse.require_type_of(out);
  }
  if (out.rank() == 4) {
    lse.require_shape("[batch, heads, queries]", {out.shape[0], out.shape[2], out.shape[1]});
  } else {
    lse.require_shape("[heads, tokens]", {out.shape[1], out.shape[0]});
  }
}

template <class Api>
void check_merge_parts(const Operand<Api>& out_a, const Operand<Api>& lse_a, const Operand<Api>& out_b,
                       const Operand<Api>& lse_b) {
  out_a.require_float();
  out_b.require_float();
  require(out_a.rank() == 4 || out_a.rank() == 3,
          "out_a must be [batch, queries, heads, head size] or [tokens, heads, head size], but has shape ",
          out_a.shape);
  require(out_b.shape == out_a.shape, "out_b must have out_a's shape, ", out_a.shape, ", but has ",
          out_b.shape);
  check_lse_of(out_a, lse_a);
  check_lse_of(out_b, lse_b);
  const int64_t batch = out_a.rank() == 4 ? known(out_a.shape[0]) : 1;
  require_count("the number of rows", product_of({batch, known(out_a.shape[-3]), known(out_a.shape[-2])}));
  require_count("the head size", known(out_a.shape[-1]));
}

// `type` is the result's.
template <class Api>
void check_merged_out(const Operand<Api>& out, const Operand<Api>& out_a, const typename Api::Type& type) {
  require(out.type == type, "out must have the result's type, ", type, ", but is ", out.type);
  require(out.shape == out_a.shape, "out must have out_a's shape, ", out_a.shape, ", but has ", out.shape);
}

}  // namespace hipattn::host
