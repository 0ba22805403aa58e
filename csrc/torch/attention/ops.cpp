// torch.ops.hipattn.flash_attn, and its twin for packed sequences. Both check, and call the forward pass.
#include <ATen/ops/randint.h>
#include <c10/core/GradMode.h>

#include <limits>
#include <tuple>

#include "torch/attention/checks.h"
#include "torch/attention/gradients.h"
#include "torch/attention/heads_first.h"
#include "torch/attention/passes.h"
#include "torch/common/dispatch.h"

namespace hipattn::ops {
namespace {

using at::Tensor;
using host::require;
using Outputs = std::tuple<Tensor, Tensor>;

const c10::TypedOperatorHandle<decltype(attention_forward)>& forward_op() {
  static const auto op = find_op<decltype(attention_forward)>("hipattn::_flash_attn");
  return op;
}

const c10::TypedOperatorHandle<decltype(attention_forward)>& paged_op() {
  static const auto op = find_op<decltype(attention_forward)>("hipattn::_flash_attn_paged");
  return op;
}

int64_t known_batch(const Tensor& q) {
  int64_t batch = 1;
  for (int64_t dim = 0; dim < q.dim() - 3; ++dim) batch = host::product_of({batch, known(q.sym_size(dim))});
  return batch;
}

bool any_needs_gradient(const Tensor& q, const Tensor& k, const Tensor& v, const OptionalTensor& mask,
                        const OptionalTensor& sinks) {
  return c10::GradMode::is_enabled() &&
         (q.requires_grad() || k.requires_grad() || v.requires_grad() || (mask && mask->requires_grad()) ||
          (sinks && sinks->requires_grad()));
}

void check_backward_size(const Tensor& q) {
  host::check_backward_rows(known_batch(q), known(q.sym_size(-3)), known(q.sym_size(-2)));
}

// The seed is drawn on the device, so each replay of a graph gets a new one. Inductor would put a generator
// of its own in place of the overload of `randint` that names none.
OptionalTensor draw_dropout_seed(double dropout_p, const Tensor& q) {
  require(dropout_p >= 0 && dropout_p <= 1, "dropout_p must be from 0 to 1, but is ", dropout_p);
  if (static_cast<float>(dropout_p) == 0) return std::nullopt;
  return at::randint(std::numeric_limits<int64_t>::max(), {2}, std::optional<at::Generator>(),
                     q.options().dtype(at::kLong));
}

// The memory order of `query` [..., H, S, D], or the one `given`, with dimensions numbered as in
// [..., S, H, D].
at::DimVector order_like(const Tensor& query, at::OptionalIntArrayRef given) {
  at::DimVector order = given ? at::DimVector(*given) : memory_order(query);
  const int64_t heads = query.dim() - 3;
  for (int64_t& dim : order) dim = dim < heads ? dim : 2 * heads + 1 - dim;
  return order;
}

// `heads_first` serves scaled_dot_product_attention, whose views cost less here than in Python. Tensors are
// then [..., H, S, D], with one batch dimension or more, and `out` is laid out like the query unless
// `out_order` lists its other dimensions than the last, outermost first.
Outputs flash_attn(const Tensor& query, const Tensor& key, const Tensor& value, const OptionalTensor& mask,
                   std::optional<double> scale, bool causal, bool causal_top_left,
                   const OptionalTensor& seqlens_q, const OptionalTensor& seqlens_k, int64_t window_left,
                   int64_t window_right, double softcap, const OptionalTensor& alibi_slopes,
                   const OptionalTensor& sinks, double dropout_p, bool heads_first,
                   at::OptionalIntArrayRef out_order, OptionalPath path) {
  require_strided("q", query);
  require_strided("k", key);
  require_strided("v", value);
  const bool for_backward = any_needs_gradient(query, key, value, mask, sinks);
  // Four views that autograd tracks would nearly double the time of a call, so where it can, the autograd
  // function takes the tensors as they came.
  const bool differentiates_as_given =
      heads_first && for_backward &&
      goes_straight_to_autograd({query, key, value, mask, alibi_slopes, sinks});
  const auto swapped = [&](const Tensor& tensor) {
    return heads_first ? swap_heads(tensor, for_backward && !differentiates_as_given) : tensor;
  };
  const Tensor q = swapped(query), k = swapped(key), v = swapped(value);

  check_attention_operands(q, k, v, heads_first ? std::max<int64_t>(q.dim(), 4) : 4);
  require(q.dim() == 4 || !(seqlens_q || seqlens_k || alibi_slopes || sinks),
          "lengths, slopes and sinks need one batch dimension, but q has shape ", query.sym_sizes());
  if (mask) check_attention_mask(*mask, q, k);
  if (seqlens_q) check_lengths("seqlens_q", *seqlens_q, q);
  if (seqlens_k) check_lengths("seqlens_k", *seqlens_k, q);
  if (alibi_slopes) check_alibi_slopes(*alibi_slopes, q);
  if (sinks) check_sinks(*sinks, q);
  check_attention_numbers(scale, softcap, window_left, window_right);
  check_attention_sizes(known_batch(q), q, k, std::nullopt);
  if (for_backward) check_backward_size(q);

  const at::DimVector order = heads_first ? order_like(query, out_order) : at::DimVector{0, 1, 2};
  const auto attend = [&](const auto&... arguments) -> Outputs {
    if (differentiates_as_given) {
      torch::jit::Stack stack{arguments...};
      return differentiate_heads_first(query, key, value, forward_op(), stack);
    }
    ForwardOutputs outputs = forward_op().call(arguments...);
    return {swapped(std::get<0>(outputs)), std::move(std::get<1>(outputs))};
  };
  const OptionalTensor none;
  return attend(q, k, v, mask, seqlens_q, seqlens_k, alibi_slopes, sinks, scale, window_left,
                causal ? 0 : window_right, causal_top_left, softcap, dropout_p,
                draw_dropout_seed(dropout_p, q), none, none, none, at::IntArrayRef(order), for_backward,
                resolve_path(path));
}

// `packed` as a batch of one.
Tensor unpacked(const char* name, const Tensor& packed) {
  require_strided(name, packed);
  require(packed.dim() == 3, name, " must be [tokens, heads, head size], but has shape ", packed.sym_sizes());
  return packed.unsqueeze(0);
}

void check_int32(const char* name, const Tensor& tensor, const Tensor& q) {
  require_same_device(name, tensor, "q", q);
  require(tensor.scalar_type() == at::kInt, name, " must be int32, but is ", TypeName{tensor.scalar_type()});
}

// Returns the number of sequences.
c10::SymInt check_offsets(const Tensor& cu_seqlens_q, const Tensor& cu_seqlens_k, const Tensor& q) {
  check_int32("cu_seqlens_q", cu_seqlens_q, q);
  check_int32("cu_seqlens_k", cu_seqlens_k, q);
  require(cu_seqlens_q.dim() == 1 && cu_seqlens_q.sym_size(0) > 0,
          "cu_seqlens_q must have shape [sequences + 1], but has ", cu_seqlens_q.sym_sizes());
  require(cu_seqlens_k.sym_sizes() == cu_seqlens_q.sym_sizes(),
          "cu_seqlens_k must have the shape of cu_seqlens_q, ", cu_seqlens_q.sym_sizes(), ", but has ",
          cu_seqlens_k.sym_sizes());
  return cu_seqlens_q.sym_size(0) - 1;
}

void check_pages(const Tensor& block_table, const Tensor& q, const Tensor& k, const Tensor& v,
                 const c10::SymInt& sequences) {
  check_int32("block_table", block_table, q);
  require_strided("k", k);
  require_strided("v", v);
  require(block_table.dim() == 2 && block_table.sym_size(0) == sequences,
          "block_table must have a row for each of the ", sequences, " sequences, but has shape ",
          block_table.sym_sizes());
  require(k.dim() == 4 && v.dim() == 4,
          "with block_table, k and v must be [pages, page size, heads, head size], but have the shapes ",
          k.sym_sizes(), " and ", v.sym_sizes());
}

Outputs flash_attn_varlen(const Tensor& query, const Tensor& key, const Tensor& value,
                          const Tensor& cu_seqlens_q, const Tensor& cu_seqlens_k, double dropout_p,
                          std::optional<double> scale, bool causal, int64_t window_left, int64_t window_right,
                          double softcap, const OptionalTensor& alibi_slopes, const OptionalTensor& sinks,
                          const OptionalTensor& block_table, bool causal_top_left, OptionalPath path) {
  const Tensor q = unpacked("q", query);
  const Tensor k = block_table ? key : unpacked("k", key), v = block_table ? value : unpacked("v", value);
  const c10::SymInt sequences = check_offsets(cu_seqlens_q, cu_seqlens_k, q);
  if (block_table) check_pages(*block_table, q, k, v, sequences);
  check_attention_operands(q, k, v, 4, block_table.has_value());
  if (alibi_slopes) check_alibi_slopes(*alibi_slopes, q, sequences);
  if (sinks) check_sinks(*sinks, q);
  check_attention_numbers(scale, softcap, window_left, window_right);
  check_attention_sizes(known(sequences), q, k, block_table);
  const bool for_backward = !block_table && any_needs_gradient(q, k, v, std::nullopt, sinks);
  if (for_backward) check_backward_size(q);

  const auto& op = block_table ? paged_op() : forward_op();
  const ForwardOutputs outputs =
      op.call(q, k, v, std::nullopt, std::nullopt, std::nullopt, alibi_slopes, sinks, scale, window_left,
              causal ? 0 : window_right, causal_top_left, softcap, dropout_p, draw_dropout_seed(dropout_p, q),
              cu_seqlens_q, cu_seqlens_k, block_table, {0, 1, 2}, for_backward, resolve_path(path));
  return {std::get<0>(outputs).squeeze(0), std::get<1>(outputs).squeeze(0)};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(hipattn, library) {
  library.def(
      "flash_attn(Tensor q, Tensor k, Tensor v, Tensor? mask=None, float? scale=None, bool causal=False, *, "
      "bool causal_top_left=False, Tensor? seqlens_q=None, Tensor? seqlens_k=None, int window_left=-1, "
      "int window_right=-1, float softcap=0.0, Tensor? alibi_slopes=None, Tensor? sinks=None, "
      "float dropout_p=0.0, bool _heads_first=False, int[]? _out_order=None, str? _path=None) "
      "-> (Tensor out, Tensor lse)",
      {at::Tag::needs_fixed_stride_order, at::Tag::pt2_compliant_tag});
  library.impl("flash_attn", c10::DispatchKey::CompositeImplicitAutograd, TORCH_FN(flash_attn));
  register_autocast(library, "flash_attn", 4);

  library.def(
      "_flash_attn_varlen(Tensor q, Tensor k, Tensor v, Tensor cu_seqlens_q, Tensor cu_seqlens_k, "
      "float dropout_p, float? scale, bool causal, int window_left, int window_right, float softcap, "
      "Tensor? alibi_slopes, Tensor? sinks, Tensor? block_table, *, bool causal_top_left=False, str? "
      "_path=None) "
      "-> (Tensor out, Tensor lse)",
      {at::Tag::needs_fixed_stride_order, at::Tag::pt2_compliant_tag});
  library.impl("_flash_attn_varlen", c10::DispatchKey::CompositeImplicitAutograd,
               TORCH_FN(flash_attn_varlen));
  register_autocast(library, "_flash_attn_varlen", 3);
}

}  // namespace hipattn::ops
