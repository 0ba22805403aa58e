// torch's calls, made of hipattn's ops. Each function gives torch's values in torch's layout, or leaves the
// call. It leaves every call that torch might refuse, so that errors are torch's own.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string_view>

#include "torch/common/call.h"
#include "torch/patch/routing.h"

namespace hipattn::ops {

// The result of a call, or why it is left to torch.
struct Outcome {
  Outcome(at::Tensor out) : result(std::move(out)) {}
  Outcome(const char* reason) : why_left(reason) {}

  at::Tensor result;
  const char* why_left = nullptr;
};

inline constexpr const char* kNeedsWeights = "need_weights is True, and hipattn never stores the weights";

// Whether the tensor is one of those with which torch traces plain tensors.
bool stands_for_plain_tensor(const at::Tensor& tensor);

// Each takes the arguments of an op of torch's. This is aten::scaled_dot_product_attention.
Outcome take_attention(Routing routing, const at::Tensor& query, const at::Tensor& key,
                       const at::Tensor& value, const OptionalTensor& mask, double dropout_p, bool is_causal,
                       std::optional<double> scale, bool enable_gqa);

// aten::conv2d, and its overload with the padding "valid" or "same".
Outcome take_convolution(Routing routing, const at::Tensor& input, const at::Tensor& weight,
                         const OptionalTensor& bias, c10::SymIntArrayRef stride, c10::SymIntArrayRef padding,
                         c10::SymIntArrayRef dilation, const c10::SymInt& groups);
Outcome take_named_padding(Routing routing, const at::Tensor& input, const at::Tensor& weight,
                           const OptionalTensor& bias, c10::SymIntArrayRef stride, std::string_view padding,
                           c10::SymIntArrayRef dilation, const c10::SymInt& groups);

// aten::_native_multi_head_attention, the fast path of nn.MultiheadAttention and nn.TransformerEncoderLayer.
Outcome take_multi_head(Routing routing, const at::Tensor& query, const at::Tensor& key,
                        const at::Tensor& value, int64_t width, int64_t heads, const at::Tensor& in_weight,
                        const at::Tensor& in_bias, const at::Tensor& out_weight, const at::Tensor& out_bias,
                        const OptionalTensor& mask, bool need_weights, bool average_weights,
                        std::optional<int64_t> mask_type);

// aten::_transformer_encoder_layer_fwd. Only tracing needs it: torch's kernel calls the op above.
Outcome take_encoder_layer(Routing routing, const at::Tensor& x, int64_t width, int64_t heads,
                           const at::Tensor& in_weight, const at::Tensor& in_bias,
                           const at::Tensor& out_weight, const at::Tensor& out_bias, bool use_gelu,
                           bool norm_first, double eps, const at::Tensor& gain_1, const at::Tensor& shift_1,
                           const at::Tensor& gain_2, const at::Tensor& shift_2, const at::Tensor& up_weight,
                           const at::Tensor& up_bias, const at::Tensor& down_weight,
                           const at::Tensor& down_bias, const OptionalTensor& mask,
                           std::optional<int64_t> mask_type);

}  // namespace hipattn::ops
