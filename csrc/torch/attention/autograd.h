// The autograd function of `_flash_attn`. In Python, it would take several times as long as a small call's
// kernels.
#pragma once

#include <tuple>

#include "torch/common/dispatch.h"

namespace hipattn::ops {

// Makes the call, and gives its `out` and `lse`. `heads_first` may hold three [..., H, S, D] tensors, of
// which the call's q, k and v are swapped views. `out` is then [..., H, S, D] too, and one node lies between
// them all.
std::tuple<at::Tensor, at::Tensor> differentiate_attention(const BoxedCall& call,
                                                           at::TensorList heads_first = {});

}  // namespace hipattn::ops
