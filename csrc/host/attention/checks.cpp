#include "host/attention/checks.h"

#include "host/attention/inputs.h"

namespace hipattn::host {
namespace {

void check_inputs(const AttentionInputs& inputs) {
  AttentionChecks(CppApi(), inputs, inputs.is_cache).run();
  require(inputs.appended_keys == 0 || (inputs.appended_keys > 0 && inputs.seqlens_k),
          "appended_keys must be 0, or positive and with seqlens_k, but is ", inputs.appended_keys);
  require_count("appended_keys", inputs.appended_keys);
  require(inputs.batch_slices > 0, "batch_slices must be positive, but is ", inputs.batch_slices);
  if (inputs.dropout > 0) {
    require(inputs.dropout_seed.has_value(), "dropout needs dropout_seed");
    require_tensor("dropout_seed", *inputs.dropout_seed, DType::i64, {2});
  }
}

void check_mask_gradient(const AttentionBackwardParams& params, const TensorView<4>& grad) {
  require(params.mask && params.mask->dtype != DType::boolean, "grad_mask needs an additive mask");
  CppApi::operand("grad_mask", grad).require_float();
  for (size_t dim = 0; dim < grad.size.size(); ++dim) {
    require(grad.size[dim] == 1 || grad.size[dim] == params.mask->size[dim], "grad_mask must broadcast to ",
            params.mask->size, ", but has shape ", grad.size);
  }
}

void check_forward_results(const AttentionBackwardParams& params) {
  const auto& [batch, queries, heads, head_size] = params.q.size;
  const DType dtype = params.q.dtype;
  if (params.lse) {
    require(!params.out_residual && params.softmax_state.numel() == 0,
            "lse stands in place of out_residual and softmax_state, so they must be left out");
    return require_tensor("lse", *params.lse, DType::f32, {batch, heads, queries});
  }
  require(params.out_residual.has_value() == (dtype != DType::f32),
          "out_residual goes with f16 and bf16, and them alone");
  if (params.out_residual) require_tensor("out_residual", *params.out_residual, dtype, params.out.size);
  require_tensor("softmax_state", params.softmax_state, DType::f32, {batch, heads, queries, 2});
}

}  // namespace

void check_attention_params(const AttentionParams& params) {
  check_inputs(params);
  const auto& [batch, queries, heads, head_size] = params.q.size;
  const std::array<int64_t, 4> out_size{batch, queries, heads, params.v.size[3]};
  require_tensor("out", params.out, params.q.dtype, out_size);
  require_tensor("lse", params.lse, DType::f32, {batch, heads, queries});
  check_kv_splits("key_splits", params.key_splits);
  if (params.out_residual) {
    require(params.q.dtype != DType::f32, "out_residual is for f16 and bf16 alone");
    require_tensor("out_residual", *params.out_residual, params.q.dtype, out_size);
  }
  if (params.softmax_state) {
    require_tensor("softmax_state", *params.softmax_state, DType::f32, {batch, heads, queries, 2});
  }
}

void check_attention_params(const AttentionBackwardParams& params) {
  check_inputs(params);
  require(!is_cache(params), "attention to a key cache has no backward");
  const auto& [batch, queries, heads, head_size] = params.q.size;
  const DType dtype = params.q.dtype;
  check_backward_size(CppApi::operand("q", params.q).shape);
  require_tensor("out", params.out, dtype, {batch, queries, heads, params.v.size[3]});
  require_tensor("grad_out", params.grad_out, dtype, params.out.size);
  check_forward_results(params);
  // The passes for these take the rounding of `out` for an error of their own sums.
  require(!params.lse || !(params.sinks || params.grad_mask), "lse can't be used with sinks or grad_mask");
  if (params.delta) require_tensor("delta", *params.delta, DType::f32, {batch, heads, queries});
  if (params.grad_lse) require_tensor("grad_lse", *params.grad_lse, DType::f32, {batch, heads, queries});
  if (params.grad_q) require_tensor("grad_q", *params.grad_q, dtype, params.q.size);
  require(params.grad_k.has_value() == params.grad_v.has_value(), "grad_k and grad_v go together");
  if (params.grad_k && params.grad_v) {
    require_tensor("grad_k", *params.grad_k, dtype, params.k.size);
    require_tensor("grad_v", *params.grad_v, dtype, params.v.size);
  }
  if (params.grad_mask) check_mask_gradient(params, *params.grad_mask);
  if (const auto& grad = params.grad_sinks) {
    require(params.sinks.has_value(), "grad_sinks needs sinks");
    CppApi::operand("grad_sinks", grad).require_float();
    require_tensor("grad_sinks", *grad, grad->dtype, {heads});
  }
}

void require_dense_state(const TensorView<4>& state) {
  const auto dense = dense_view<4>(state.data, state.dtype, state.size);
  bool fits = has_aligned_runs(state, 3, alignof(kernels::SoftmaxState));
  for (const int dim : {1, 2}) fits &= state.size[dim] == 1 || state.stride[dim] == dense.stride[dim];
  require(fits || state.numel() == 0,
          "softmax_state must be dense within each batch, and aligned to 8 bytes, but has the strides ",
          state.stride);
}

}  // namespace hipattn::host
