// Attention's private ops, `_flash_attn` and its two derivatives. `_flash_attn_paged` is the same forward
// pass with no derivative, for calls with a block_table. Those that end in `_out` write the caller's tensors.
#include <array>

#include "hipattn/attention_backward.h"
#include "host/attention/checks.h"
#include "torch/attention/autograd.h"
#include "torch/attention/batch_slices.h"
#include "torch/attention/layout.h"
#include "torch/attention/options.h"
#include "torch/common/written.h"

namespace hipattn::ops {
namespace {

using at::Tensor;

at::IntArrayRef batch_of(const Tensor& q) { return q.sizes().slice(0, q.dim() - 3); }

// The sizes of q's batch, and then `rest`.
at::DimVector batch_and(const Tensor& q, std::initializer_list<int64_t> rest) {
  at::DimVector size(batch_of(q));
  size.append(rest);
  return size;
}

void bind_inputs(const AttentionArguments& inputs, const Call& call, BatchSlices& slices,
                 AttentionInputs& params) {
  slices.bind("q", inputs.q, params.q);
  slices.bind("k", inputs.k, params.k);
  slices.bind("v", inputs.v, params.v);
  const int64_t batch = params.q.size[0], queries = params.q.size[1], heads = params.q.size[2],
                keys = params.k.size[1];
  const auto bind_mask = [&](const char* name, const Tensor& mask, int64_t rows, int64_t columns,
                             TensorView<4>& view) {
    if (slices.has_one_dimension()) {
      view = call.broadcast_view<4>(name, mask, {batch, heads, rows, columns});
    } else {
      slices.bind(name, mask.expand(batch_and(inputs.q, {heads, rows, columns})), view);
    }
  };
  if (inputs.mask) bind_mask("mask", *inputs.mask, queries, keys, params.mask.emplace());
  if (inputs.block_mask) {
    params.block_rows = inputs.block_rows;
    params.block_keys = inputs.block_keys;
    bind_mask("block_mask", *inputs.block_mask, host::blocks_over(queries, inputs.block_rows),
              host::blocks_over(keys, inputs.block_keys), params.block_mask.emplace());
  }
  params.dropout_seed = call.view<1>("dropout_seed", inputs.dropout_seed);
  params.offsets_q = call.view<1>("cu_seqlens_q", inputs.offsets_q);
  params.offsets_k = call.view<1>("cu_seqlens_k", inputs.offsets_k);
  params.block_table = call.view<2>("block_table", inputs.block_table);
  inputs.copy_to(params, call);
}

// Neither the kernel nor dropout's masks depend on how the batch is sliced.
template <class Function>
void for_each_slice(const BatchSlices& slices, AttentionInputs& params, Function launch) {
  const int64_t whole_batch = params.q.size[0];
  slices.for_each([&](int64_t first, int64_t step) {
    params.batch_slices = whole_batch == 0 ? 1 : whole_batch / params.q.size[0];
    params.dropout_first_sequence = first;
    params.dropout_sequence_step = step;
    launch();
  });
}

void run_forward(const AttentionArguments& inputs, const Call& call, const Tensor& out, const Tensor& lse,
                 const OptionalTensor& out_residual, const OptionalTensor& softmax_state, KernelPath path) {
  AttentionParams params;
  BatchSlices slices(call, batch_of(inputs.q));
  bind_inputs(inputs, call, slices, params);
  inputs.copy_serving_fields_to(params, call);
  slices.bind("out", out, params.out);
  slices.bind("lse", lse, params.lse);
  slices.bind("out_residual", out_residual, params.out_residual);
  slices.bind("softmax_state", softmax_state, params.softmax_state);

  // Each slice takes the KV splits of the whole, and so gives the same bits.
  if (!slices.has_one_dimension()) params.key_splits = plan_attention(params, call.device(), path).key_splits;
  for_each_slice(slices, params,
                 [&] { call.run(params, path, plan_attention, explain_attention, launch_attention); });
}

// Gives lse.
std::tuple<Tensor> attention_forward_out(AttentionArguments&& inputs, const Tensor& out,
                                         const std::string& path) {
  const Tensor& q = inputs.q;
  const Call call("flash_attn", "q", q);
  claim_written(inputs, {{"out", out}});
  Tensor lse = call.output(batch_and(q, {q.size(-2), q.size(-3)}), at::kFloat);
  run_forward(inputs, call, out, lse, std::nullopt, std::nullopt, path_named(path));
  return {std::move(lse)};
}

// Gives out and lse, and with `for_backward` also out_residual (for 16-bit types) and softmax_state.
std::tuple<Tensor, Tensor, OptionalTensor, OptionalTensor> attention_forward(const AttentionArguments& inputs,
                                                                             const at::DimVector& out_order,
                                                                             bool for_backward,
                                                                             const std::string& path) {
  const Tensor& q = inputs.q;
  const Call call("flash_attn", "q", q);
  const int64_t heads = q.size(-2), queries = q.size(-3);
  const at::DimVector size = batch_and(q, {queries, heads, inputs.v.size(-1)});
  Tensor out = call.output(size, strides_in_order(size, out_order), q.scalar_type());
  Tensor lse = call.output(batch_and(q, {heads, queries}), at::kFloat);
  OptionalTensor out_residual, softmax_state;
  if (for_backward) {
    if (q.element_size() == 2) out_residual = call.output(size, out.strides(), q.scalar_type());
    softmax_state = call.output(batch_and(q, {heads, queries, 2}), at::kFloat);
  }
  run_forward(inputs, call, out, lse, out_residual, softmax_state, path_named(path));
  return {std::move(out), std::move(lse), std::move(out_residual), std::move(softmax_state)};
}

// The gradient of a mask, in the mask's own shape. A launch sums it over its slice of the batch. Several
// slices may share the mask, so with several batch dimensions their parts are added up here, in float32.
class MaskGradient {
 public:
  MaskGradient(const Call& call, const AttentionArguments& inputs, BatchSlices& slices, TensorView<4>& view)
      : type_(inputs.mask->scalar_type()), view_(view) {
    const at::IntArrayRef size = inputs.mask->sizes();
    part_ = call.output(size, slices.has_one_dimension() ? type_ : at::kFloat);
    if (!slices.has_one_dimension() || inputs.q.size(0) == 0) total_ = part_.new_zeros(size);
    const auto from_end = [&](size_t place) { return place <= size.size() ? size[size.size() - place] : 1; };
    slices.bind("grad_mask", part_.expand(batch_and(inputs.q, {from_end(3), from_end(2), from_end(1)})),
                view);
  }

  template <class Function>
  void add_slice(Function launch) {
    if (view_.stride[0] == 0 && view_.size[0] > 0) view_.size[0] = 1;
    launch();
    if (!total_.defined() || view_.numel() == 0) return;
    const int64_t offset = static_cast<const float*>(view_.data) - part_.const_data_ptr<float>();
    total_.as_strided(view_.size, view_.stride, offset)
        .add_(part_.as_strided(view_.size, view_.stride, offset));
  }

  Tensor result() const { return total_.defined() ? total_.to(type_) : part_; }

 private:
  at::ScalarType type_;
  TensorView<4>& view_;
  Tensor part_, total_;
};

// An unwanted gradient is undefined. torch batches a backward pass only if each result is a plain Tensor.
using Gradients = std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor>;

// Gives the gradients of q, of k and v together, of the mask and of the sinks, as far as `wanted` says.
// Without `out`, which the caller may have changed in place, it runs the forward pass again.
Gradients attention_backward(const AttentionArguments& inputs, OptionalTensor out,
                             OptionalTensor out_residual, OptionalTensor softmax_state,
                             const Tensor& grad_out, const OptionalTensor& grad_lse,
                             const at::DimVector& q_order, const at::DimVector& k_order,
                             const at::DimVector& v_order, std::array<bool, 4> wanted,
                             const std::string& path) {
  if (!out)
    std::tie(out, std::ignore, out_residual, softmax_state) = attention_forward(inputs, q_order, true, path);
  const Call call("flash_attn_backward", "q", inputs.q);
  const auto [wants_q, wants_keys, wants_mask, wants_sinks] = wanted;
  host::require((inputs.mask || !wants_mask) && (inputs.sinks || !wants_sinks),
                "an absent mask or sinks has no gradient");
  host::require(softmax_state->is_contiguous(), "softmax_state must be contiguous, but has the strides ",
                softmax_state->strides());
  const auto gradient_of = [&](const Tensor& input, at::IntArrayRef order, bool is_wanted) -> OptionalTensor {
    if (!is_wanted) return std::nullopt;
    return call.output(input.sizes(), strides_in_order(input.sizes(), order), input.scalar_type());
  };
  const OptionalTensor grad_q = gradient_of(inputs.q, q_order, wants_q),
                       grad_k = gradient_of(inputs.k, k_order, wants_keys),
                       grad_v = gradient_of(inputs.v, v_order, wants_keys);
  const OptionalTensor grad_sinks = wants_sinks ? gradient_of(*inputs.sinks, {}, true) : std::nullopt;

  AttentionBackwardParams params;
  BatchSlices slices(call, batch_of(inputs.q));
  bind_inputs(inputs, call, slices, params);
  slices.bind("out", *out, params.out);
  slices.bind("out_residual", out_residual, params.out_residual);
  slices.bind("softmax_state", *softmax_state, params.softmax_state);
  slices.bind("grad_out", grad_out, params.grad_out);
  slices.bind("grad_lse", grad_lse, params.grad_lse);
  slices.bind("grad_q", grad_q, params.grad_q);
  slices.bind("grad_k", grad_k, params.grad_k);
  slices.bind("grad_v", grad_v, params.grad_v);
  params.grad_sinks = call.view<1>("grad_sinks", grad_sinks);
  std::optional<MaskGradient> grad_mask;
  if (wants_mask) grad_mask.emplace(call, inputs, slices, params.grad_mask.emplace());

  const auto launch = [&] {
    call.run(params, path_named(path), plan_attention_backward, explain_attention_backward,
             launch_attention_backward);
  };
  for_each_slice(slices, params, [&] { grad_mask ? grad_mask->add_slice(launch) : launch(); });
  return {grad_q.value_or(Tensor()), grad_k.value_or(Tensor()), grad_v.value_or(Tensor()),
          grad_mask ? grad_mask->result() : Tensor(), grad_sinks.value_or(Tensor())};
}

// The backward pass from any `out` and `lse`, in one batch dimension. Gives delta.
std::tuple<Tensor> attention_backward_out(AttentionArguments&& inputs, const Tensor& out, const Tensor& lse,
                                          const Tensor& grad_out, const Tensor& grad_q, const Tensor& grad_k,
                                          const Tensor& grad_v, const std::string& path) {
  const Call call("flash_attn_backward", "q", inputs.q);
  claim_written(inputs, {{"dq", grad_q}, {"dk", grad_k}, {"dv", grad_v}},
                {{"out", out}, {"softmax_lse", lse}, {"dout", grad_out}});
  Tensor delta = call.output(lse.sizes(), at::kFloat);
  AttentionBackwardParams params;
  BatchSlices slices(call, batch_of(inputs.q));
  bind_inputs(inputs, call, slices, params);
  params.out = call.view<4>("out", out);
  params.lse = call.view<3>("softmax_lse", lse);
  params.grad_out = call.view<4>("dout", grad_out);
  params.grad_q = call.view<4>("dq", grad_q);
  params.grad_k = call.view<4>("dk", grad_k);
  params.grad_v = call.view<4>("dv", grad_v);
  params.delta = call.view<3>("delta", delta);
  call.run(params, path_named(path), plan_attention_backward, explain_attention_backward,
           launch_attention_backward);
  return {std::move(delta)};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(hipattn, library) {
  const std::string inputs = "(" + schema_of<AttentionArguments>() + ", ";
  for (const char* name : {"_flash_attn", "_flash_attn_paged"}) {
    define_op(library, name + inputs +
                           "int[] out_order, bool for_backward, str path) -> (Tensor out, Tensor lse, "
                           "Tensor? out_residual, Tensor? softmax_state)");
    register_kernel(library, name, c10::DispatchKey::CUDA, attention_forward);
  }
  register_autograd(library, "_flash_attn", [](const BoxedCall& call) {
    auto [out, lse] = differentiate_attention(call);
    call.result("out") = std::move(out);
    call.result("lse") = std::move(lse);
  });
  register_autograd_shortcut(library, "_flash_attn_paged");

  define_op(library, "_flash_attn_out" + inputs + "Tensor(out!) out, str path) -> Tensor");
  register_kernel(library, "_flash_attn_out", c10::DispatchKey::CUDA, attention_forward_out);
  register_autograd_shortcut(library, "_flash_attn_out");

  define_op(library, "_flash_attn_backward" + inputs +
                         "Tensor? out, Tensor? out_residual, Tensor softmax_state, Tensor grad_out, "
                         "Tensor? grad_lse, int[] q_order, int[] k_order, int[] v_order, bool[4] wanted, "
                         "str path) -> (Tensor grad_q, Tensor grad_k, Tensor grad_v, Tensor grad_mask, "
                         "Tensor grad_sinks)");
  register_kernel(library, "_flash_attn_backward", c10::DispatchKey::CUDA, attention_backward);
  register_autograd_shortcut(library, "_flash_attn_backward");

  define_op(library, "_flash_attn_backward_out" + inputs +
                         "Tensor out, Tensor lse, Tensor grad_out, Tensor(dq!) dq, Tensor(dk!) dk, "
                         "Tensor(dv!) dv, str path) -> Tensor");
  register_kernel(library, "_flash_attn_backward_out", c10::DispatchKey::CUDA, attention_backward_out);
  register_autograd_shortcut(library, "_flash_attn_backward_out");

  // hipattn/_ops/attention/derivatives.py implements it. `by_x` is the incoming gradient of x's gradient.
  define_op(library,
            "_flash_attn_double_backward" + inputs +
                "Tensor grad_out, Tensor? grad_lse, Tensor? by_q, Tensor? by_k, Tensor? by_v, "
                "Tensor? by_mask, Tensor? by_sinks, bool[] wanted) -> (Tensor to_q, Tensor to_k, "
                "Tensor to_v, Tensor to_mask, Tensor to_sinks, Tensor to_grad_out, Tensor to_grad_lse)");
  register_autograd_shortcut(library, "_flash_attn_double_backward");
}

}  // namespace hipattn::ops
