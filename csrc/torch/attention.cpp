// torch.ops.hipattn.flash_attn, and the private op below it.
#include "hipattn/attention.h"

#include <cmath>
#include <tuple>

#include "torch/attention_checks.h"
#include "torch/batch_slices.h"
#include "torch/call.h"
#include "torch/dispatch.h"

namespace hipattn::ops {
namespace {

using at::Tensor;
using Outputs = std::tuple<Tensor, Tensor>;

// Dense strides, with the last dimension innermost and the others in `order`, outermost first.
at::DimVector strides_in_order(at::IntArrayRef size, at::IntArrayRef order) {
  at::DimVector sorted(order);
  std::sort(sorted.begin(), sorted.end());
  bool is_permutation = sorted.size() + 1 == size.size();
  for (size_t i = 0; i < sorted.size(); ++i) is_permutation &= sorted[i] == static_cast<int64_t>(i);
  host::require(is_permutation, "out_order must name each of out's dimensions but the last, but is ", order);

  at::DimVector strides(size.size(), 1);
  int64_t stride = std::max<int64_t>(size.back(), 1);
  for (auto dim = order.rbegin(); dim != order.rend(); ++dim) {
    strides[*dim] = stride;
    stride *= std::max<int64_t>(size[*dim], 1);
  }
  return strides;
}

// Launches once for each slice of the batch, with the key splits of the whole, and so with the same bits.
void run_sliced(const Call& call, AttentionParams params, KernelPath path, const Tensor& q, const Tensor& k,
                const Tensor& v, const OptionalTensor& mask, const Tensor& out, const Tensor& lse) {
  BatchSlices slices(call, q.sizes().slice(0, q.dim() - 3));
  slices.bind("q", q, params.q);
  slices.bind("k", k, params.k);
  slices.bind("v", v, params.v);
  slices.bind("out", out, params.out);
  slices.bind("lse", lse, params.lse);
  if (mask) {
    at::DimVector scores(lse.sizes());
    scores.push_back(k.size(-3));
    slices.bind("mask", mask->expand(scores), params.mask.emplace());
  }
  params.key_splits = plan_attention(params, call.device(), path).key_splits;
  slices.for_each([&] { call.run(params, path, plan_attention, explain_attention, launch_attention); });
}

Outputs flash_attn_kernel(const Tensor& q, const Tensor& k, const Tensor& v, const OptionalTensor& mask,
                          const OptionalTensor& seqlens_q, const OptionalTensor& seqlens_k,
                          const OptionalTensor& alibi_slopes, const OptionalTensor& sinks,
                          std::optional<double> scale, int64_t window_left, int64_t window_right,
                          bool top_left, double softcap, at::IntArrayRef out_order, std::string_view path) {
  const Call call("flash_attn", "q", q);
  const int64_t heads = q.size(-2);
  const int64_t queries = q.size(-3);

  at::DimVector size(q.sizes());
  size.back() = v.size(-1);
  Tensor out = call.output(size, strides_in_order(size, out_order), q.scalar_type());
  size.resize(size.size() - 3);
  size.append({heads, queries});
  Tensor lse = call.output(size, at::kFloat);

  AttentionParams params;
  params.scale = static_cast<float>(scale.value_or(1 / std::sqrt(std::max<int64_t>(q.size(-1), 1))));
  params.window_left = window_left;
  params.window_right = window_right;
  params.top_left = top_left;
  params.softcap = static_cast<float>(softcap);
  params.seqlens_q = call.view<1>("seqlens_q", seqlens_q);
  params.seqlens_k = call.view<1>("seqlens_k", seqlens_k);
  params.sinks = call.view<1>("sinks", sinks);
  if (alibi_slopes) {
    params.alibi_slopes = call.broadcast_view<2>("alibi_slopes", *alibi_slopes, {q.size(0), heads});
  }
  if (q.dim() > 4) {
    run_sliced(call, params, path_named(path), q, k, v, mask, out, lse);
    return {std::move(out), std::move(lse)};
  }
  params.q = call.view<4>("q", q);
  params.k = call.view<4>("k", k);
  params.v = call.view<4>("v", v);
  params.out = call.view<4>("out", out);
  params.lse = call.view<3>("lse", lse);
  if (mask) params.mask = call.broadcast_view<4>("mask", *mask, {q.size(0), heads, queries, k.size(1)});
  call.run(params, path_named(path), plan_attention, explain_attention, launch_attention);
  return {std::move(out), std::move(lse)};
}

// The order in memory of all dimensions of `query` [..., H, S, D] but the last, outermost first, as they are
// numbered in [..., S, H, D]. A dimension whose stride says nothing keeps its place.
at::DimVector order_like(const Tensor& query) {
  const c10::SymIntArrayRef sizes = query.sym_sizes(), strides = query.sym_strides();
  at::DimVector order, places;
  for (int64_t dim = 0; dim < query.dim() - 1; ++dim) {
    order.push_back(dim);
    if (sizes[dim] > 1 && strides[dim] != 0) places.push_back(dim);
  }
  for (auto outer = places.begin(); outer != places.end(); ++outer) {
    for (auto inner = outer + 1; inner != places.end(); ++inner) {
      if (strides[order[*outer]] < strides[order[*inner]]) std::swap(order[*outer], order[*inner]);
    }
  }
  const int64_t heads = query.dim() - 3;
  for (int64_t& dim : order) dim = dim < heads ? dim : 2 * heads + 1 - dim;
  return order;
}

// `heads_first` serves scaled_dot_product_attention, whose views cost less here than in Python. Tensors are
// then
// [..., H, S, D], with one batch dimension or more, and `out` is laid out like the query.
Outputs flash_attn(const Tensor& query, const Tensor& key, const Tensor& value, const OptionalTensor& mask,
                   std::optional<double> scale, bool causal, bool causal_top_left,
                   const OptionalTensor& seqlens_q, const OptionalTensor& seqlens_k, int64_t window_left,
                   int64_t window_right, double softcap, const OptionalTensor& alibi_slopes,
                   const OptionalTensor& sinks, bool heads_first, OptionalPath path) {
  const auto swapped = [&](const Tensor& tensor) { return heads_first ? tensor.transpose(-3, -2) : tensor; };
  const Tensor q = swapped(query), k = swapped(key), v = swapped(value);

  check_attention_operands(q, k, v, heads_first ? std::max<int64_t>(q.dim(), 4) : 4);
  if (mask) check_attention_mask(*mask, q, k);
  if (seqlens_q) check_lengths("seqlens_q", *seqlens_q, q);
  if (seqlens_k) check_lengths("seqlens_k", *seqlens_k, q);
  if (alibi_slopes) check_alibi_slopes(*alibi_slopes, q);
  if (sinks) check_sinks(*sinks, q);
  check_attention_numbers(scale, softcap, window_left, window_right);

  static const auto op = find_op<decltype(flash_attn_kernel)>("hipattn::_flash_attn");
  const at::DimVector order = heads_first ? order_like(query) : at::DimVector{0, 1, 2};
  auto [out, lse] = op.call(q, k, v, mask, seqlens_q, seqlens_k, alibi_slopes, sinks, scale, window_left,
                            causal ? 0 : window_right, causal_top_left, softcap, order, resolve_path(path));
  return {swapped(out), std::move(lse)};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(hipattn, library) {
  library.def(
      "flash_attn(Tensor q, Tensor k, Tensor v, Tensor? mask=None, float? scale=None, bool causal=False, *, "
      "bool causal_top_left=False, Tensor? seqlens_q=None, Tensor? seqlens_k=None, int window_left=-1, "
      "int window_right=-1, float softcap=0.0, Tensor? alibi_slopes=None, Tensor? sinks=None, "
      "bool _heads_first=False, str? _path=None) -> (Tensor out, Tensor lse)",
      {at::Tag::needs_fixed_stride_order, at::Tag::pt2_compliant_tag});
  library.impl("flash_attn", c10::DispatchKey::CompositeImplicitAutograd, TORCH_FN(flash_attn));
  register_autocast(library, "flash_attn", 4);

  library.def(
      "_flash_attn(Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? seqlens_q, Tensor? seqlens_k, "
      "Tensor? alibi_slopes, Tensor? sinks, float? scale, int window_left, int window_right, bool top_left, "
      "float softcap, int[] out_order, str path) -> (Tensor out, Tensor lse)",
      {at::Tag::needs_fixed_stride_order, at::Tag::pt2_compliant_tag});
  library.impl("_flash_attn", c10::DispatchKey::CUDA, TORCH_FN(flash_attn_kernel));
  register_autograd_shortcut(library, "_flash_attn");
}

}  // namespace hipattn::ops
