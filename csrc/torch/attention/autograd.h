// The autograd function of `_flash_attn`. In Python, it would take several times as long as a small call's
// kernels.
#pragma once

#include <tuple>

#include "torch/common/dispatch.h"

namespace hipattn::ops {

void differentiate_attention(const BoxedCall& call);

// Makes a call of `_flash_attn` whose q, k and v are the swapped views of these three [..., H, S, D] tensors.
// Gives `out` as [..., H, S, D] too, and `lse`, with one node of autograd's between them all.
std::tuple<at::Tensor, at::Tensor> differentiate_heads_first(const at::Tensor& query, const at::Tensor& key,
                                                             const at::Tensor& value, const BoxedCall& call);

}  // namespace hipattn::ops
