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

// Whether it is a fake or functional tensor, which takes the place of an ordinary one while torch traces.
bool is_tracing_tensor(const at::Tensor& tensor);

// Each takes the arguments of an op of torch's. This is aten::scaled_dot_product_attention.
Outcome try_attention(Routing routing, const at::Tensor& query, const at::Tensor& key,
                      const at::Tensor& value, const OptionalTensor& mask, double dropout_p, bool is_causal,
                      std::optional<double> scale, bool enable_gqa);

// aten::conv2d, and its overload with the padding "valid" or "same".
Outcome try_convolution(Routing routing, const at::Tensor& input, const at::Tensor& weight,
                        const OptionalTensor& bias, c10::SymIntArrayRef stride, c10::SymIntArrayRef padding,
                        c10::SymIntArrayRef dilation, const c10::SymInt& groups);
Outcome try_named_padding(Routing routing, const at::Tensor& input, const at::Tensor& weight,
                          const OptionalTensor& bias, c10::SymIntArrayRef stride, std::string_view padding,
                          c10::SymIntArrayRef dilation, const c10::SymInt& groups);

// aten::_native_multi_head_attention, the fast path of nn.MultiheadAttention and nn.TransformerEncoderLayer.
Outcome try_multi_head(Routing routing, const at::Tensor& query, const at::Tensor& key,
                       const at::Tensor& value, int64_t embed_dim, int64_t heads,
                       const at::Tensor& qkv_weight, const at::Tensor& qkv_bias, const at::Tensor& out_weight,
                       const at::Tensor& out_bias, const OptionalTensor& mask, bool need_weights,
                       bool average_weights, std::optional<int64_t> mask_type);

// aten::_transformer_encoder_layer_fwd. Only tracing needs it: torch's kernel calls the op above.
Outcome try_encoder_layer(Routing routing, const at::Tensor& x, int64_t embed_dim, int64_t heads,
                          const at::Tensor& qkv_weight, const at::Tensor& qkv_bias,
                          const at::Tensor& out_weight, const at::Tensor& out_bias, bool use_gelu,
                          bool norm_first, double eps, const at::Tensor& norm1_weight,
                          const at::Tensor& norm1_bias, const at::Tensor& norm2_weight,
                          const at::Tensor& norm2_bias, const at::Tensor& up_weight,
                          const at::Tensor& up_bias, const at::Tensor& down_weight,
                          const at::Tensor& down_bias, const OptionalTensor& mask,
                          std::optional<int64_t> mask_type);

}  // namespace hipattn::ops
