#include "torch/attention/passes.h"

#include <algorithm>
#include <array>

#include "hipattn/attention_backward.h"
#include "torch/attention/batch_slices.h"
#include "torch/attention/gradients.h"
#include "torch/common/dispatch.h"

namespace hipattn::ops {
namespace {

using at::Tensor;

// The arguments with which each op begins.
constexpr const char* kInputsSchema =
    "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? seqlens_q, Tensor? seqlens_k, Tensor? alibi_slopes, "
    "Tensor? sinks, float? scale, int window_left, int window_right, bool top_left, float softcap, "
    "float dropout_p, Tensor? dropout_seed, Tensor? offsets_q, Tensor? offsets_k, Tensor? block_table";

struct Inputs {
  const Tensor &q, &k, &v;
  const OptionalTensor &mask, &seqlens_q, &seqlens_k, &alibi_slopes, &sinks;
  std::optional<double> scale;
  int64_t window_left, window_right;
  bool top_left;
  double softcap, dropout_p;
  const OptionalTensor &dropout_seed, &offsets_q, &offsets_k, &block_table;

  at::IntArrayRef batch() const { return q.sizes().slice(0, q.dim() - 3); }

  // The batch's sizes, and then `rest`.
  at::DimVector batch_of(std::initializer_list<int64_t> rest) const {
    at::DimVector size(batch());
    size.append(rest);
    return size;
  }

  void bind(const Call& call, BatchSlices& slices, AttentionInputs& params) const {
    const int64_t heads = q.size(-2), queries = q.size(-3), keys = k.size(-3);
    slices.bind("q", q, params.q);
    slices.bind("k", k, params.k);
    slices.bind("v", v, params.v);
    if (mask && slices.has_one_dimension()) {
      params.mask = call.broadcast_view<4>("mask", *mask, {q.size(0), heads, queries, keys});
    } else if (mask) {
      slices.bind("mask", mask->expand(batch_of({heads, queries, keys})), params.mask.emplace());
    }
    if (scale) params.scale = static_cast<float>(*scale);
    params.window_left = window_left;
    params.window_right = window_right;
    params.top_left = top_left;
    params.softcap = static_cast<float>(softcap);
    params.dropout = static_cast<float>(dropout_p);
    params.dropout_seed = call.view<1>("dropout_seed", dropout_seed);
    params.seqlens_q = call.view<1>("seqlens_q", seqlens_q);
    params.seqlens_k = call.view<1>("seqlens_k", seqlens_k);
    params.offsets_q = call.view<1>("offsets_q", offsets_q);
    params.offsets_k = call.view<1>("offsets_k", offsets_k);
    params.block_table = call.view<2>("block_table", block_table);
    params.sinks = call.view<1>("sinks", sinks);
    if (alibi_slopes) {
      const int64_t sequences = offsets_q ? offsets_q->size(0) - 1 : q.size(0);
      params.alibi_slopes = call.broadcast_view<2>("alibi_slopes", *alibi_slopes, {sequences, heads});
    }
  }
};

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

// False also where it depends on data, and so can't be guarded on.
bool is_known(const c10::SymBool& condition) {
#ifdef TORCH_GUARD_OR_FALSE
  return TORCH_GUARD_OR_FALSE(condition);
#else
  return TORCH_GUARD_SIZE_OBLIVIOUS(condition);  // torch 2.7
#endif
}

// Dense strides, with the last dimension innermost and the others in `order`, outermost first.
at::DimVector strides_in_order(at::IntArrayRef size, at::IntArrayRef order) {
  bool is_permutation = order.size() + 1 == size.size();
  for (size_t dim = 0; dim < order.size(); ++dim)
    is_permutation &= std::count(order.begin(), order.end(), static_cast<int64_t>(dim)) == 1;
  host::require(is_permutation, "an order must name each dimension but the last, but is ", order);

  at::DimVector strides(size.size(), 1);
  int64_t stride = std::max<int64_t>(size.back(), 1);
  for (auto dim = order.rbegin(); dim != order.rend(); ++dim) {
    strides[*dim] = stride;
    stride *= std::max<int64_t>(size[*dim], 1);
  }
  return strides;
}

// The gradient of a mask, in the mask's own shape. A launch sums it over its slice of the batch. Several
// slices may share the mask, so with several batch dimensions their parts are added up here, in float32.
class MaskGradient {
 public:
  MaskGradient(const Call& call, const Inputs& inputs, BatchSlices& slices, TensorView<4>& view)
      : type_(inputs.mask->scalar_type()), view_(view) {
    const at::IntArrayRef size = inputs.mask->sizes();
    part_ = call.output(size, slices.has_one_dimension() ? type_ : at::kFloat);
    if (!slices.has_one_dimension() || inputs.q.size(0) == 0) total_ = part_.new_zeros(size);
    const auto from_end = [&](size_t place) { return place <= size.size() ? size[size.size() - place] : 1; };
    slices.bind("grad_mask", part_.expand(inputs.batch_of({from_end(3), from_end(2), from_end(1)})), view);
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
Gradients attention_backward(const Tensor& q, const Tensor& k, const Tensor& v, const OptionalTensor& mask,
                             const OptionalTensor& seqlens_q, const OptionalTensor& seqlens_k,
                             const OptionalTensor& alibi_slopes, const OptionalTensor& sinks,
                             std::optional<double> scale, int64_t window_left, int64_t window_right,
                             bool top_left, double softcap, double dropout_p,
                             const OptionalTensor& dropout_seed, const OptionalTensor& offsets_q,
                             const OptionalTensor& offsets_k, const OptionalTensor& block_table,
                             const OptionalTensor& out, const OptionalTensor& out_residual,
                             const Tensor& softmax_state, const OptionalTensor& /*ran_on*/,
                             const Tensor& grad_out, const OptionalTensor& grad_lse, at::IntArrayRef q_order,
                             at::IntArrayRef k_order, at::IntArrayRef v_order, std::array<bool, 4> wanted,
                             std::string_view path) {
  const auto [used_out, lse, used_residual, used_state, ran_on] =
      out ? ForwardOutputs(*out, Tensor(), out_residual, softmax_state, std::nullopt)
          : attention_forward(q, k, v, mask, seqlens_q, seqlens_k, alibi_slopes, sinks, scale, window_left,
                              window_right, top_left, softcap, dropout_p, dropout_seed, offsets_q, offsets_k,
                              block_table, q_order, true, path);
  const Call call("flash_attn_backward", "q", q);
  const Inputs inputs{q,
                      k,
                      v,
                      mask,
                      seqlens_q,
                      seqlens_k,
                      alibi_slopes,
                      sinks,
                      scale,
                      window_left,
                      window_right,
                      top_left,
                      softcap,
                      dropout_p,
                      dropout_seed,
                      offsets_q,
                      offsets_k,
                      block_table};
  const auto [wants_q, wants_keys, wants_mask, wants_sinks] = wanted;
  host::require((mask || !wants_mask) && (sinks || !wants_sinks), "an absent mask or sinks has no gradient");
  host::require(softmax_state.is_contiguous(), "softmax_state must be contiguous, but has the strides ",
                softmax_state.strides());
  const auto gradient_of = [&](const Tensor& input, at::IntArrayRef order, bool is_wanted) -> OptionalTensor {
    if (!is_wanted) return std::nullopt;
    return call.output(input.sizes(), strides_in_order(input.sizes(), order), input.scalar_type());
  };
  const OptionalTensor grad_q = gradient_of(q, q_order, wants_q),
                       grad_k = gradient_of(k, k_order, wants_keys),
                       grad_v = gradient_of(v, v_order, wants_keys);
  const OptionalTensor grad_sinks = wants_sinks ? gradient_of(*sinks, {}, true) : std::nullopt;

  AttentionBackwardParams params;
  BatchSlices slices(call, inputs.batch());
  inputs.bind(call, slices, params);
  slices.bind("out", used_out, params.out);
  slices.bind("out_residual", used_residual, params.out_residual);
  slices.bind("softmax_state", *used_state, params.softmax_state);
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

}  // namespace

at::DimVector memory_order(const Tensor& tensor) {
  const c10::SymIntArrayRef sizes = tensor.sym_sizes(), strides = tensor.sym_strides();
  at::DimVector order, places;
  for (int64_t dim = 0; dim < tensor.dim() - 1; ++dim) {
    order.push_back(dim);
    if (!is_known(sizes[dim].sym_le(1)) && !is_known(strides[dim].sym_eq(0))) places.push_back(dim);
  }
  for (auto outer = places.begin(); outer != places.end(); ++outer) {
    for (auto inner = outer + 1; inner != places.end(); ++inner) {
      if (is_known(strides[order[*outer]].sym_lt(strides[order[*inner]])))
        std::swap(order[*outer], order[*inner]);
    }
  }
  return order;
}

ForwardOutputs attention_forward(const Tensor& q, const Tensor& k, const Tensor& v,
                                 const OptionalTensor& mask, const OptionalTensor& seqlens_q,
                                 const OptionalTensor& seqlens_k, const OptionalTensor& alibi_slopes,
                                 const OptionalTensor& sinks, std::optional<double> scale,
                                 int64_t window_left, int64_t window_right, bool top_left, double softcap,
                                 double dropout_p, const OptionalTensor& dropout_seed,
                                 const OptionalTensor& offsets_q, const OptionalTensor& offsets_k,
                                 const OptionalTensor& block_table, at::IntArrayRef out_order,
                                 bool for_backward, std::string_view path) {
  const Call call("flash_attn", "q", q);
  const Inputs inputs{q,
                      k,
                      v,
                      mask,
                      seqlens_q,
                      seqlens_k,
                      alibi_slopes,
                      sinks,
                      scale,
                      window_left,
                      window_right,
                      top_left,
                      softcap,
                      dropout_p,
                      dropout_seed,
                      offsets_q,
                      offsets_k,
                      block_table};
  const int64_t heads = q.size(-2), queries = q.size(-3);
  const at::DimVector size = inputs.batch_of({queries, heads, v.size(-1)});
  Tensor out = call.output(size, strides_in_order(size, out_order), q.scalar_type());
  Tensor lse = call.output(inputs.batch_of({heads, queries}), at::kFloat);
  OptionalTensor out_residual, softmax_state;
  if (for_backward) {
    if (q.element_size() == 2) out_residual = call.output(size, out.strides(), q.scalar_type());
    softmax_state = call.output(inputs.batch_of({heads, queries, 2}), at::kFloat);
  }

  AttentionParams params;
  BatchSlices slices(call, inputs.batch());
  inputs.bind(call, slices, params);
  slices.bind("out", out, params.out);
  slices.bind("lse", lse, params.lse);
  slices.bind("out_residual", out_residual, params.out_residual);
  slices.bind("softmax_state", softmax_state, params.softmax_state);

  const KernelPath chosen = path_named(path);
  // Each slice takes the key splits of the whole, and so gives the same bits.
  if (!slices.has_one_dimension())
    params.key_splits = plan_attention(params, call.device(), chosen).key_splits;
  for_each_slice(slices, params,
                 [&] { call.run(params, chosen, plan_attention, explain_attention, launch_attention); });
  return {std::move(out), std::move(lse), std::move(out_residual), std::move(softmax_state), std::nullopt};
}

TORCH_LIBRARY_FRAGMENT(hipattn, library) {
  for (const char* name : {"_flash_attn", "_flash_attn_paged"}) {
    library.def(host::join(name, "(", kInputsSchema,
                           ", int[] out_order, bool for_backward, str path) -> (Tensor out, Tensor lse, "
                           "Tensor? out_residual, Tensor? softmax_state, Tensor? ran_on)")
                    .c_str(),
                {at::Tag::needs_fixed_stride_order, at::Tag::pt2_compliant_tag});
    library.impl(name, c10::DispatchKey::CUDA, TORCH_FN(attention_forward));
  }
  register_autograd(library, "_flash_attn", differentiate_attention);
  register_autograd_shortcut(library, "_flash_attn_paged");

  library.def(host::join("_flash_attn_backward(", kInputsSchema,
                         ", Tensor? out, Tensor? out_residual, Tensor softmax_state, Tensor? ran_on, "
                         "Tensor grad_out, Tensor? grad_lse, int[] q_order, int[] k_order, int[] v_order, "
                         "bool[4] wanted, str path) -> (Tensor grad_q, Tensor grad_k, Tensor grad_v, "
                         "Tensor grad_mask, Tensor grad_sinks)")
                  .c_str(),
              {at::Tag::needs_fixed_stride_order, at::Tag::pt2_compliant_tag});
  library.impl("_flash_attn_backward", c10::DispatchKey::CUDA, TORCH_FN(attention_backward));
  register_autograd_shortcut(library, "_flash_attn_backward");

  // hipattn/_ops/attention/derivatives.py implements it. `by_x` is the incoming gradient of x's gradient.
  library.def(
      host::join("_flash_attn_double_backward(", kInputsSchema,
                 ", Tensor grad_out, Tensor? grad_lse, Tensor? by_q, Tensor? by_k, Tensor? by_v, "
                 "Tensor? by_mask, Tensor? by_sinks, bool[] wanted) -> (Tensor to_q, Tensor to_k, "
                 "Tensor to_v, Tensor to_mask, Tensor to_sinks, Tensor to_grad_out, Tensor to_grad_lse)")
          .c_str(),
      {at::Tag::needs_fixed_stride_order, at::Tag::pt2_compliant_tag});
  register_autograd_shortcut(library, "_flash_attn_double_backward");
}

}  // namespace hipattn::ops
