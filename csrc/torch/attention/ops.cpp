// torch.ops.hipattn.flash_attn, its twin for packed sequences, and the two passes for callers that join them
// themselves. Each checks its arguments, and calls a private op.
#include <ATen/ops/randint.h>
#include <c10/core/GradMode.h>

#include <limits>
#include <tuple>

#include "host/attention/checks.h"
#include "host/merge/checks.h"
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

void check_inputs(const AttentionArguments& inputs, int rank, bool for_backward) {
  const TorchApi api{"q", inputs.q};
  const host::AttentionChecks checks(api, inputs, /*is_cache=*/false, rank);
  checks.run();
  host::check_kv_splits("num_splits", inputs.key_splits);
  if (for_backward) host::check_backward_size(checks.q.shape);
}

void check_and_draw_seed(AttentionArguments& inputs, int rank, bool for_backward) {
  check_inputs(inputs, rank, for_backward);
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

// Gives out, lse and dropout's seed. Without offsets, the tensors have a batch dimension.
std::tuple<Tensor, Tensor, OptionalTensor> forward_pass(VarlenArguments&& given,
                                                        const std::optional<std::string>& path) {
  static const c10::OperatorHandle forward = find_op("hipattn::_flash_attn"),
                                   paged = find_op("hipattn::_flash_attn_paged");
  const bool is_packed = given.offsets_q.has_value();
  if (is_packed) make_batch_of_one(given);
  AttentionArguments& inputs = given;
  const bool is_paged = inputs.block_table.has_value();
  const bool for_backward = !is_paged && needs_gradient(inputs.q, inputs.k, inputs.v, inputs);
  check_and_draw_seed(inputs, 4, for_backward);
  OptionalTensor seed = inputs.dropout_seed;
  const torch::jit::Stack results = call_op(is_paged ? paged : forward, std::move(inputs),
                                            at::IntArrayRef{0, 1, 2}, for_backward, resolve_path(path));
  const Tensor &out = results[0].toTensor(), &lse = results[1].toTensor();
  return {is_packed ? out.squeeze(0) : out, is_packed ? lse.squeeze(0) : lse, std::move(seed)};
}

Outputs flash_attn_varlen(VarlenArguments&& packed, const std::optional<std::string>& path) {
  require_strided("cu_seqlens_q", packed.offsets_q.value_or(Tensor()));
  auto [out, lse, seed] = forward_pass(std::move(packed), path);
  return {std::move(out), std::move(lse)};
}

// The arguments have flash-attn's names. Gives delta.
std::tuple<Tensor> backward_pass(VarlenArguments&& given, const std::optional<std::string>& path,
                                 const OptionalTensor& seed, const Tensor& out, const Tensor& lse,
                                 const Tensor& dout, const Tensor& dq, const Tensor& dk, const Tensor& dv) {
  static const c10::OperatorHandle backward = find_op("hipattn::_flash_attn_backward_out");
  const Tensor q = given.q, k = given.k, v = given.v;
  const bool is_packed = given.offsets_q.has_value();
  if (is_packed) make_batch_of_one(given);
  AttentionArguments& inputs = given;
  check_inputs(inputs, 4, true);

  const TorchApi api{"q", q};
  const auto like = [&](const char* name, const Tensor& tensor, c10::SymIntArrayRef size,
                        const char* layout) {
    const auto operand = api.operand(name, tensor);
    operand.require_type_of(api.operand("q", q));
    operand.require_shape(layout, host::Shape(size.data(), size.size()));
    return operand;
  };
  c10::SymDimVector out_size(q.sym_sizes());
  out_size.back() = v.sym_size(-1);
  host::check_lse_of(like("out", out, out_size, "of the result"), api.operand("softmax_lse", lse));
  like("dout", dout, out_size, "of the result");
  check_written_rows(like("dq", dq, q.sym_sizes(), "of q"), dq);
  check_written_rows(like("dk", dk, k.sym_sizes(), "of k"), dk);
  check_written_rows(like("dv", dv, v.sym_sizes(), "of v"), dv);
  if (static_cast<float>(inputs.dropout) != 0) {
    const auto state = api.operand("rng_state", seed);
    host::require(state.is_given, "dropout needs the rng_state of the forward pass, but it is None");
    state.require_type(DType::i64);
    state.require_shape("of the forward's", {2});
    inputs.dropout_seed = seed;
  }

  const auto batched = [&](const Tensor& tensor) { return is_packed ? tensor.unsqueeze(0) : tensor; };
  const Tensor delta = call_op(backward, std::move(inputs), batched(out), batched(lse), batched(dout),
                               batched(dq), batched(dk), batched(dv), resolve_path(path))[0]
                           .toTensor();
  for (const Tensor* written : {&dq, &dk, &dv}) note_written(*written);
  return {is_packed ? delta.squeeze(0) : delta};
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

  // No autocast, as backward needs `out` in the type of the caller's q, k and v.
  define_op(library, "_forward_pass" + packed + ") -> (Tensor out, Tensor lse, Tensor? seed)");
  register_kernel(library, "_forward_pass", kComposite, forward_pass);

  define_op(library, "_backward_pass" + packed +
                         ", Tensor? seed, Tensor out, Tensor lse, Tensor dout, Tensor(dq!) dq, "
                         "Tensor(dk!) dk, Tensor(dv!) dv) -> Tensor");
  register_kernel(library, "_backward_pass", kComposite, backward_pass);
}

}  // namespace hipattn::ops
