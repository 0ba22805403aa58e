// The checks of the convolution's inputs, for the C++ API and the torch ops alike (see
// host/common/operand.h). Each throws InvalidArgument.
#pragma once

#include "host/common/operand.h"

namespace hipattn::host {

// Returns the strides over H and W.
inline std::array<int64_t, 2> checked_conv1x1_stride(Shape<int64_t> stride) {
  require((stride.rank() == 1 || stride.rank() == 2) && stride[0] > 0 && stride[-1] > 0,
          "stride must be one or two positive integers, but is ", stride);
  return {stride[0], stride[-1]};
}

template <class Api>
void check_conv1x1_weight(const Operand<Api>& weight) {
  require(weight.rank() == 2 || (weight.rank() == 4 && weight.shape[2] == 1 && weight.shape[3] == 1),
          weight.name, " must be [K, C, 1, 1] or [K, C], but has shape ", weight.shape);
}

template <class Api>
void check_conv1x1_tensors(const Operand<Api>& x, const Operand<Api>& weight, const Operand<Api>& bias) {
  x.require_float();
  if (x.rank() != 3) x.require_rank(4, "[N, C, H, W] or [C, H, W]");
  weight.require_type_of(x);
  check_conv1x1_weight(weight);
  require(weight.shape[1] == x.shape[-3], "weight must have x's ", x.shape[-3],
          " input channels, but has shape ", weight.shape);
  bias.require_type_of(x);
  bias.require_shape("[K]", {weight.shape[0]});

  require_count("x's number of channels", known(x.shape[-3]));
  require_count("weight's number of output channels", known(weight.shape[0]));
  const int64_t batch = x.rank() == 3 ? 1 : known(x.shape[0]);
  const int64_t height = known(x.shape[-2]), width = known(x.shape[-1]);
  for (const int64_t size : {batch, height, width}) require_count("a size of x", size);
  require_count("x's number of pixels", product_of({batch, height, width}));
}

}  // namespace hipattn::host
