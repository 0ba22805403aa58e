// The checks of the rotary embedding's arguments, for the C++ API and the torch ops alike (see
// host/common/operand.h). Each throws InvalidArgument.
#pragma once

#include "host/common/operand.h"

namespace hipattn::host {

inline constexpr int64_t kMaxRotatedHeadSize = int64_t{1} << 24;

// Takes RotaryParams, or the torch ops' struct. In torch, packed tokens have no batch dimension.
template <class Api, class Inputs>
void check_rotary_inputs(const Api& api, const Inputs& inputs) {
  const auto x = api.operand("x", inputs.x);
  const auto cos = api.operand("cos", inputs.cos), sin = api.operand("sin", inputs.sin);
  const auto offsets = api.operand(Api::name("offsets", "cu_seqlens"), inputs.offsets);
  const auto firsts = api.operand(Api::name("first_positions", "seqlen_offsets"), inputs.first_positions);
  x.require_float();
  if (Api::kIsTorch && offsets) {
    x.require_rank(3, "[tokens, heads, head size] with cu_seqlens");
  } else {
    x.require_rank(4, "[batch, length, heads, head size]");
    require(!offsets || x.shape[0] == 1, "with offsets, x must have a batch of 1, but has shape ", x.shape);
  }
  const int64_t batch = x.rank() == 4 ? known(x.shape[0]) : 1;
  require_count("the number of rows", product_of({batch, known(x.shape[-3]), known(x.shape[-2])}));
  require_count("the head size", known(x.shape[-1]), kMaxRotatedHeadSize);

  cos.require_float();
  require(cos.rank() == 2 && cos.shape[1] * 2 <= x.shape[-1],
          "cos must be [positions, rotary_dim / 2] with rotary_dim at most x's head size, ", x.shape[-1],
          ", but has shape ", cos.shape);
  require_count("the number of positions", known(cos.shape[0]));
  sin.require_type_of(cos);
  sin.require_shape("of cos", cos.shape);
  require(offsets || cos.shape[0] >= x.shape[1], "cos must have a row for each of x's ", x.shape[1],
          " positions, but has shape ", cos.shape);

  offsets.require_type(DType::i32);
  require(!offsets || (offsets.rank() == 1 && offsets.shape[0] >= 1), offsets.name,
          " must be [sequences + 1], but has shape ", offsets.shape);
  if (offsets) require_count("the number of sequences", known(offsets.shape[0]));
  firsts.require_index_type();
  firsts.require_shape("[sequences]", {offsets ? offsets.shape[0] - 1 : x.shape[0]});
}

}  // namespace hipattn::host
