// torch.ops.hipattn.flash_attn, and its twin for packed sequences. Both check, and call the forward pass.
#include <ATen/ops/randint.h>
#include <c10/core/GradMode.h>

#include <limits>
#include <tuple>

#include "host/attention/checks.h"
#include "torch/attention/autograd.h"
#include "torch/attention/layout.h"
#include "torch/attention/options.h"
#include "torch/common/cache_autocast.h"
#include "torch/common/written.h"

namespace hipattn::ops {
namespace {

using at::Tensor;
using Outputs = std::tuple<Tensor, Tensor>;

bool needs_gradient(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options) {
  return c10::GradMode::is_enabled() && (q.requires_grad() || k.requires_grad() || v.requires_grad() ||
                                         (options.mask && options.mask->requires_grad()) ||
                                         (options.sinks && options.sinks->requires_grad()));
}

void check_and_draw_seed(AttentionArguments& inputs, int rank, bool for_backward) {
  const TorchApi api{"q", inputs.q};
  const host::AttentionChecks checks(api, inputs, /*is_cache=*/false, rank);
  checks.run();
  host::check_kv_splits("num_splits", inputs.key_splits);
  if (for_backward) host::check_backward_size(checks.q.shape);
  // The seed is drawn on the device, so each replay of a graph gets a new one. Inductor would put a generator
  // of its own in place of the overload of `randint` that names none.
  if (static_cast<float>(inputs.dropout) != 0) {
    inputs.dropout_seed = at::randint(std::numeric_limits<int64_t>::max(), {2},
                                      std::optional<at::Generator>(), inputs.q.options().dtype(at::kLong));
  }
}

// The memory order of `query` [..., H, S, D], or the one `given`, with dimensions numbered as in
// [..., S, H, D].
at::DimVector order_like(const Tensor& query, const std::optional<at::DimVector>& given) {
  at::DimVector order = given ? *given : memory_order(query);
  const int64_t heads = query.dim() - 3;
  for (int64_t& dim : order) dim = dim < heads ? dim : 2 * heads + 1 - dim;
  return order;
}

void set_block_mask(AttentionArguments& inputs, const OptionalTensor& block_mask,
                    const std::optional<at::DimVector>& block_size) {
  host::require(!block_mask || block_size, "block_mask needs block_size, which is None");
  if (!block_size) return;
  host::require(block_mask.has_value(), "block_size needs block_mask, which is None");
  host::require(block_size->size() == 2, "block_size must be (rows, keys), but is ",
                at::IntArrayRef(*block_size));
  inputs.block_mask = block_mask;
  inputs.block_rows = block_size->front();
  inputs.block_keys = block_size->back();
}

// `heads_first` serves scaled_dot_product_attention, whose views cost less here than in Python. Tensors are
// then [..., H, S, D], with one batch dimension or more, and `out` is laid out like the query unless
// `out_order` lists its other dimensions than the last, outermost first.
Outputs flash_attn(const Tensor& query, const Tensor& key, const Tensor& value, AttentionOptions&& options,
                   bool heads_first, const std::optional<at::DimVector>& out_order,
                   const std::optional<std::string>& path, const OptionalTensor& block_mask,
                   const std::optional<at::DimVector>& block_size) {
  static const c10::OperatorHandle forward = find_op("hipattn::_flash_attn");
  require_strided("q", query);
  require_strided("k", key);
  require_strided("v", value);
  const bool for_backward = needs_gradient(query, key, value, options);
  // Four views that autograd tracks would nearly double the time of a call, so where it can, the autograd
  // function takes the tensors as they came.
  const bool differentiates_as_given =
      heads_first && for_backward &&
      goes_straight_to_autograd(
          {query, key, value, options.mask, options.alibi_slopes, options.sinks, block_mask});
  const auto swapped = [&](const Tensor& tensor) {
    return heads_first ? swap_heads(tensor, for_backward && !differentiates_as_given) : tensor;
  };
  AttentionArguments inputs{std::move(options), swapped(query), swapped(key), swapped(value)};
  set_block_mask(inputs, block_mask, block_size);
  const int rank = heads_first ? std::max(static_cast<int>(query.dim()), 4) : 4;
  const at::DimVector order = heads_first ? order_like(query, out_order) : at::DimVector{0, 1, 2};
  check_and_draw_seed(inputs, rank, for_backward);
  torch::jit::Stack stack =
      stack_of(std::move(inputs), at::IntArrayRef(order), for_backward, resolve_path(path));
  if (differentiates_as_given) return differentiate_attention({forward, {}, &stack}, {query, key, value});
  forward.callBoxed(stack);
  return {swapped(stack[0].toTensor()), std::move(stack[1]).toTensor()};
}

Tensor as_batch_of_one(const char* name, const Tensor& packed) {
  TorchApi{name, packed}.operand(name, packed).require_rank(3, "[tokens, heads, head size]");
  return packed.unsqueeze(0);
}

void make_batch_of_one(VarlenArguments& inputs) {
  require_strided("cu_seqlens_q", inputs.offsets_q.value_or(Tensor()));
  inputs.q = as_batch_of_one("q", inputs.q);
  if (inputs.block_table) return;
  inputs.k = as_batch_of_one("k", inputs.k);
  inputs.v = as_batch_of_one("v", inputs.v);
}

Outputs flash_attn_varlen(VarlenArguments&& packed, const std::optional<std::string>& path) {
  static const c10::OperatorHandle forward = find_op("hipattn::_flash_attn"),
                                   paged = find_op("hipattn::_flash_attn_paged");
  make_batch_of_one(packed);
  AttentionArguments& inputs = packed;
  const bool is_paged = inputs.block_table.has_value();
  const bool for_backward = !is_paged && needs_gradient(inputs.q, inputs.k, inputs.v, inputs);
  check_and_draw_seed(inputs, 4, for_backward);
  const torch::jit::Stack results = call_op(is_paged ? paged : forward, std::move(inputs),
                                            at::IntArrayRef{0, 1, 2}, for_backward, resolve_path(path));
  return {results[0].toTensor().squeeze(0), results[1].toTensor().squeeze(0)};
}

// Gives lse.
std::tuple<Tensor> flash_attn_varlen_out(VarlenArguments&& packed, const std::optional<std::string>& path,
                                         const Tensor& out) {
  static const c10::OperatorHandle forward = find_op("hipattn::_flash_attn_out");
  const Tensor q = packed.q;
  make_batch_of_one(packed);
  AttentionArguments& inputs = packed;
  check_and_draw_seed(inputs, 4, false);
  check_out(inputs, out, q, inputs.v.sym_size(-1));
  const torch::jit::Stack results = call_op(forward, std::move(inputs), out.unsqueeze(0), resolve_path(path));
  note_written(out);
  return {results[0].toTensor().squeeze(0)};
}

void cast_packed(const BoxedCall& call, c10::DeviceType device) {
  (call.argument("block_table").isNone() ? cast_first(3) : cast_to_cache("k", {"q"}))(call, device);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(hipattn, library) {
  constexpr auto kComposite = c10::DispatchKey::CompositeImplicitAutograd;
  define_op(library, "flash_attn(Tensor q, Tensor k, Tensor v, " +
                         schema_of<AttentionOptions>({"mask", "causal_top_left"}) +
                         ", bool _heads_first=False, int[]? _out_order=None, str? _path=None, "
                         "Tensor? block_mask=None, int[]? block_size=None) -> (Tensor out, Tensor lse)");
  register_kernel(library, "flash_attn", kComposite, flash_attn);
  register_autocast(library, "flash_attn", 4);

  const std::string packed =
      "(" + schema_of<VarlenArguments>({"block_table", "causal_top_left"}) + ", str? _path=None";
  define_op(library, "_flash_attn_varlen" + packed + ") -> (Tensor out, Tensor lse)");
  register_kernel(library, "_flash_attn_varlen", kComposite, flash_attn_varlen);
  register_autocast(library, "_flash_attn_varlen", cast_packed);

  define_op(library, "_flash_attn_varlen_out" + packed + ", Tensor(out!) out) -> Tensor");
  register_kernel(library, "_flash_attn_varlen_out", kComposite, flash_attn_varlen_out);
  register_autocast(library, "_flash_attn_varlen_out", cast_packed);
}

}  // namespace hipattn::ops
