// torch.ops.hipattn.sparse_attention, and its private `_sparse_forward` and `_sparse_backward`.
#include <c10/core/GradMode.h>

#include "host/sparse/checks.h"
#include "torch/sparse/autograd.h"
#include "torch/sparse/inputs.h"

namespace hipattn::ops {
namespace {

using at::Tensor;
using FourTensors = std::tuple<Tensor, Tensor, Tensor, Tensor>;

SparseInputs listed_inputs(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& indices,
                           const OptionalTensor& sinks, std::optional<double> scale) {
  SparseInputs inputs{{}, q, k, v, sinks, indices};
  inputs.scale = scale;
  return inputs;
}

// Gives out, lse, and what backward needs of the pass. Those two are empty unless it is `for_backward`.
FourTensors sparse_forward_kernel(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& indices,
                                  const OptionalTensor& sinks, std::optional<double> scale, bool for_backward,
                                  std::string_view path) {
  const Call call("sparse_attention", "q", q);
  SparseAttentionParams params;
  view_sparse_inputs(call, listed_inputs(q, k, v, indices, sinks, scale), params);
  const auto [batch, tokens, heads, head_size] = params.q.size;
  const bool has_residual = for_backward && q.element_size() == 2;
  Tensor out = call.output({batch, tokens, heads, v.size(3)}, q.scalar_type());
  Tensor lse = call.output({batch, heads, tokens}, at::kFloat);
  Tensor residual = call.output(has_residual ? out.sizes() : at::IntArrayRef{0}, q.scalar_type());
  Tensor state = call.output({batch, tokens, heads, for_backward ? 2 : 0}, at::kFloat);
  params.out = call.view<4>("out", out);
  params.lse = call.view<3>("lse", lse);
  if (has_residual) params.out_residual = call.view<4>("residual", residual);
  if (for_backward) params.softmax_state = call.view<4>("state", state);
  call.run(params, path_named(path), plan_sparse_attention, explain_sparse_attention,
           launch_sparse_attention);
  return {std::move(out), std::move(lse), std::move(residual), std::move(state)};
}

// A gradient that is not needed is empty. Those of k and v come together, or with `joins_keys` as their sum,
// for a v that is k's first columns. Without `out`, the forward pass runs again.
FourTensors sparse_backward_kernel(const Tensor& grad_out, const OptionalTensor& grad_lse, const Tensor& q,
                                   const Tensor& k, const Tensor& v, const Tensor& indices,
                                   const OptionalTensor& sinks, std::optional<double> scale,
                                   const OptionalTensor& out, const Tensor& residual, const Tensor& state,
                                   bool joins_keys, std::array<bool, 3> needed, std::string_view path) {
  const auto [kept_out, lse, kept_residual, kept_state] =
      out ? FourTensors{*out, {}, residual, state}
          : sparse_forward_kernel(q, k, v, indices, sinks, scale, true, path);
  const Call call("sparse_attention_backward", "q", q);
  const auto [needs_q, needs_keys, needs_sinks] = needed;
  SparseAttentionBackwardParams params;
  view_sparse_inputs(call, listed_inputs(q, k, v, indices, sinks, scale), params);
  if (joins_keys) params.v.reset();  // a saved-tensor hook may have made it a copy
  params.out = call.view<4>("out", kept_out);
  params.softmax_state = call.view<4>("state", kept_state);
  if (q.element_size() == 2) params.out_residual = call.view<4>("residual", kept_residual);
  params.grad_out = call.view<4>("grad_out", grad_out);
  params.grad_lse = call.view<3>("grad_lse", grad_lse);
  const auto gradient_of = [&](const Tensor& input, bool is_needed) {
    return call.output(is_needed ? input.sizes() : at::IntArrayRef{0}, input.scalar_type());
  };
  Tensor grad_q = gradient_of(q, needs_q), grad_k = gradient_of(k, needs_keys),
         grad_v = gradient_of(v, needs_keys && !joins_keys);
  Tensor grad_sinks = gradient_of(sinks.value_or(q), needs_sinks);
  if (needs_q) params.grad_q = call.view<4>("grad_q", grad_q);
  if (needs_keys) params.grad_k = call.view<4>("grad_k", grad_k);
  if (needs_keys && !joins_keys) params.grad_v = call.view<4>("grad_v", grad_v);
  if (needs_sinks) params.grad_sinks = call.view<1>("grad_sinks", grad_sinks);
  call.run(params, path_named(path), plan_sparse_attention_backward, explain_sparse_attention_backward,
           launch_sparse_attention_backward);
  return {std::move(grad_q), std::move(grad_k), std::move(grad_v), std::move(grad_sinks)};
}

std::tuple<Tensor, Tensor> sparse_attention(const Tensor& q, const Tensor& k, const Tensor& v,
                                            const Tensor& indices, std::optional<double> scale,
                                            const OptionalTensor& sinks, OptionalPath path) {
  const TorchApi api{"q", q};
  api.operand("q", q);
  api.operand("v", v).require_rank(4, "[batch, keys, heads, value size]");
  host::check_sparse_inputs(api, listed_inputs(q, k, v, indices, sinks, scale), v.sym_size(3));
  const bool for_backward =
      c10::GradMode::is_enabled() &&
      (q.requires_grad() || k.requires_grad() || v.requires_grad() || (sinks && sinks->requires_grad()));
  static const auto op = find_op<decltype(sparse_forward_kernel)>("hipattn::_sparse_forward");
  auto [out, lse, residual, state] =
      op.call(q, k, v, indices, sinks, scale, for_backward, resolve_path(path));
  return {std::move(out), std::move(lse)};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(hipattn, library) {
  const char* const tensors = "Tensor q, Tensor k, Tensor v, Tensor indices, ";
  define_op(
      library,
      host::join("sparse_attention(", tensors,
                 "*, float? scale=None, Tensor? sinks=None, str? _path=None) -> (Tensor out, Tensor lse)"));
  library.impl("sparse_attention", c10::DispatchKey::CompositeImplicitAutograd, TORCH_FN(sparse_attention));
  register_autocast(library, "sparse_attention", 3);

  const std::string inputs = host::join(tensors, "Tensor? sinks, float? scale, ");
  define_op(library,
            "_sparse_forward(" + inputs +
                "bool for_backward, str path) -> (Tensor out, Tensor lse, Tensor residual, Tensor state)");
  library.impl("_sparse_forward", c10::DispatchKey::CUDA, TORCH_FN(sparse_forward_kernel));
  register_autograd(library, "_sparse_forward", differentiate_sparse_attention);
  define_op(library, "_sparse_backward(Tensor grad_out, Tensor? grad_lse, " + inputs +
                         "Tensor? out, Tensor residual, Tensor state, bool joins_keys, bool[3] needed, "
                         "str path) -> (Tensor, Tensor, Tensor, Tensor)");
  library.impl("_sparse_backward", c10::DispatchKey::CUDA, TORCH_FN(sparse_backward_kernel));
  register_autograd_shortcut(library, "_sparse_backward");
}

}  // namespace hipattn::ops
