// Attention's private ops, `_flash_attn` and its two derivatives. `_flash_attn_paged` is the same forward
// pass with no derivative, for calls with a block_table. Tensors are [batch..., S, H, D].
#pragma once

#include <optional>
#include <string_view>
#include <tuple>

#include "torch/common/call.h"

namespace hipattn::ops {

// out and lse, and with `for_backward` the rest: out_residual (for 16-bit types), softmax_state, and where
// CPU tensors ran, which Python fills in.
using ForwardOutputs = std::tuple<at::Tensor, at::Tensor, OptionalTensor, OptionalTensor, OptionalTensor>;

// An order lists a tensor's dimensions but the last as they lie in memory, outermost first. In that of
// `tensor`, a dimension whose stride says nothing keeps its place.
at::DimVector memory_order(const at::Tensor& tensor);

ForwardOutputs attention_forward(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                                 const OptionalTensor& mask, const OptionalTensor& seqlens_q,
                                 const OptionalTensor& seqlens_k, const OptionalTensor& alibi_slopes,
                                 const OptionalTensor& sinks, std::optional<double> scale,
                                 int64_t window_left, int64_t window_right, bool top_left, double softcap,
                                 double dropout_p, const OptionalTensor& dropout_seed,
                                 const OptionalTensor& offsets_q, const OptionalTensor& offsets_k,
                                 const OptionalTensor& block_table, at::IntArrayRef out_order,
                                 bool for_backward, std::string_view path);

}  // namespace hipattn::ops
