// The ops below hipattn.flash_attn_with_kvcache. `_flash_attn_with_kvcache` has the part of a public op. It
// calls `_cache_append_attend`, which writes the caches, or else `_cache_attend`, which promises not to.
#include "hipattn/kv_cache.h"

#include <ATen/ops/full.h>

#include <string>
#include <tuple>

#include "torch/common/call.h"
#include "torch/common/dispatch.h"
#include "torch/kv_cache/checks.h"

namespace hipattn::ops {
namespace {

using at::Tensor;
using Outputs = std::tuple<Tensor, Tensor>;

Outputs cache_kernel(const Tensor& q, const Tensor& k_cache, const Tensor& v_cache, const OptionalTensor& k,
                     const OptionalTensor& v, const OptionalTensor& rotary_cos,
                     const OptionalTensor& rotary_sin, const OptionalTensor& seqlens,
                     const OptionalTensor& batch_idx, const OptionalTensor& leftpad,
                     const OptionalTensor& block_table, const OptionalTensor& alibi_slopes,
                     const OptionalTensor& sinks, std::optional<double> scale, int64_t window_left,
                     int64_t window_right, double softcap, bool rotary_interleaved, int64_t num_splits,
                     std::string_view path) {
  const Call call("flash_attn_with_kvcache", "q", q);
  if (k) {
    // A cache that shares its memory until it is written gets its own here.
    k_cache.mutable_data_ptr();
    v_cache.mutable_data_ptr();
  }
  KvCacheParams params;
  params.q = call.view<4>("q", q);
  params.k = call.view<4>("k_cache", k_cache);
  params.v = call.view<4>("v_cache", v_cache);
  const auto [batch, queries, heads, head_size] = params.q.size;
  // Without an index, the first sequences of a larger cache are used.
  if (!batch_idx && !block_table) {
    for (TensorView<4>* cache : {&params.k, &params.v}) cache->size[0] = std::min(cache->size[0], batch);
  }
  params.new_k = call.view<4>("k", k);
  params.new_v = call.view<4>("v", v);
  params.rotary_cos = call.view<2>("rotary_cos", rotary_cos);
  params.rotary_sin = call.view<2>("rotary_sin", rotary_sin);
  params.rotary_interleaved = rotary_interleaved;
  params.seqlens_k = call.view<1>("cache_seqlens", seqlens);
  params.cache_index = call.view<1>("cache_batch_idx", batch_idx);
  params.left_padding = call.view<1>("cache_leftpad", leftpad);
  params.block_table = call.view<2>("block_table", block_table);
  params.sinks = call.view<1>("sinks", sinks);
  if (alibi_slopes)
    params.alibi_slopes = call.broadcast_view<2>("alibi_slopes", *alibi_slopes, {batch, heads});
  if (scale) params.scale = static_cast<float>(*scale);
  params.window_left = window_left;
  params.window_right = window_right;
  params.softcap = static_cast<float>(softcap);
  params.key_splits = static_cast<int>(num_splits);

  Tensor out = call.output({batch, queries, heads, params.v.size[3]}, q.scalar_type());
  Tensor lse = call.output({batch, heads, queries}, at::kFloat);
  params.out = call.view<4>("out", out);
  params.lse = call.view<3>("lse", lse);
  call.run(params, path_named(path), plan_kv_cache, explain_kv_cache, launch_kv_cache);
  return {std::move(out), std::move(lse)};
}

// A length that the host knows can be refused, where one on the device can only give NaN.
Tensor same_lengths(const c10::SymInt& length, const c10::SymInt& room, const Tensor& q) {
  host::require(length >= 0 && length <= room, "cache_seqlens must be from 0 to ", room,
                ", the cache's length less any new tokens, but is ", length);
  return at::full_symint({q.sym_size(0)}, length, q.options().dtype(at::kInt));
}

// So that autograd notices if it had saved the old values.
void mark_written(const Tensor& cache) {
  if (!cache.is_inference()) cache.unsafeGetTensorImpl()->bump_version();
}

Outputs flash_attn_with_kvcache(const Tensor& q, const Tensor& k_cache, const Tensor& v_cache,
                                const OptionalTensor& k, const OptionalTensor& v,
                                const OptionalTensor& rotary_cos, const OptionalTensor& rotary_sin,
                                const OptionalTensor& seqlens, const OptionalTensor& batch_idx,
                                const OptionalTensor& leftpad, const OptionalTensor& block_table,
                                const OptionalTensor& alibi_slopes, const OptionalTensor& sinks,
                                std::optional<c10::SymInt> length, std::optional<double> scale, bool causal,
                                int64_t window_left, int64_t window_right, double softcap,
                                bool rotary_interleaved, int64_t num_splits, OptionalPath path) {
  check_caches(q, k_cache, v_cache);
  const c10::SymInt capacity = check_cache_layout(q, k_cache, batch_idx, block_table);
  require_with("k", k.has_value(), "v", v.has_value());
  require_with("v", v.has_value(), "k", k.has_value());
  require_with("k", k.has_value(), "cache_seqlens", seqlens || length);
  require_with("rotary_cos", rotary_cos.has_value(), "rotary_sin", rotary_sin.has_value());
  require_with("rotary_sin", rotary_sin.has_value(), "rotary_cos", rotary_cos.has_value());
  require_with("rotary_cos", rotary_cos.has_value(), "k", k.has_value());
  if (k && v) {
    check_appended("k", *k, k_cache, q, *k);
    check_appended("v", *v, v_cache, q, *k);
  }
  if (rotary_cos && rotary_sin) check_rotary(*rotary_cos, *rotary_sin, q, capacity);
  if (seqlens) check_lengths("cache_seqlens", *seqlens, q);
  if (leftpad) check_lengths("cache_leftpad", *leftpad, q);
  if (alibi_slopes) check_alibi_slopes(*alibi_slopes, q);
  if (sinks) check_sinks(*sinks, q);
  check_attention_numbers(scale, softcap, window_left, window_right);
  host::require(num_splits >= 0 && num_splits <= kMaxKeySplits, "num_splits must be from 1 to ",
                kMaxKeySplits, ", or 0 to have it chosen, but is ", num_splits);

  static const auto attend = find_op<decltype(cache_kernel)>("hipattn::_cache_attend");
  static const auto append_attend = find_op<decltype(cache_kernel)>("hipattn::_cache_append_attend");
  const OptionalTensor lengths =
      length ? same_lengths(*length, k ? capacity - k->sym_size(1) : capacity, q) : seqlens;
  Outputs outputs = (k ? append_attend : attend)
                        .call(q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, lengths, batch_idx, leftpad,
                              block_table, alibi_slopes, sinks, scale, window_left, causal ? 0 : window_right,
                              softcap, rotary_interleaved, num_splits, resolve_path(path));
  if (k && !Call::explaining()) {
    mark_written(k_cache);
    mark_written(v_cache);
  }
  return outputs;
}

// A converted cache would be a copy, and lose what is appended. So q, k and v take the cache's type.
template <c10::DispatchKey Key>
void cast_to_cache(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  constexpr int kQ = 0, kKeyCache = 1, kK = 3, kV = 4;
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(Key);
  const auto is_castable = [](const c10::IValue& value) {
    return value.isTensor() && is_float_type(value.toTensor()) &&
           value.toTensor().scalar_type() != at::kDouble;
  };
  c10::IValue* arguments = stack->data() + stack->size() - op.schema().arguments().size();
  for (const int index : {kQ, kK, kV}) {
    if (!is_castable(arguments[kKeyCache]) || !is_castable(arguments[index])) continue;
    arguments[index] = arguments[index].toTensor().to(arguments[kKeyCache].toTensor().scalar_type());
  }
  op.callBoxed(stack);
}

template <c10::DispatchKey Key>
void register_cast_to_cache(torch::Library& library, const char* name) {
  library.impl(name, torch::dispatch(Key, torch::CppFunction::makeFromBoxedFunction<&cast_to_cache<Key>>()));
}

void define(torch::Library& library, const char* name, bool writes, const char* last_arguments) {
  const std::string schema = host::join(
      name, "(Tensor q, ",
      writes ? "Tensor(a!) k_cache, Tensor(b!) v_cache" : "Tensor k_cache, Tensor v_cache",
      ", Tensor? k, Tensor? v, Tensor? rotary_cos, Tensor? rotary_sin, Tensor? seqlens, Tensor? batch_idx, "
      "Tensor? leftpad, Tensor? block_table, Tensor? alibi_slopes, Tensor? sinks, ",
      last_arguments, ") -> (Tensor out, Tensor lse)");
  library.def(schema.c_str(), {at::Tag::needs_fixed_stride_order, at::Tag::pt2_compliant_tag});
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(hipattn, library) {
  const char* const front = "_flash_attn_with_kvcache";
  define(library, front, true,
         "SymInt? length, float? scale, bool causal, int window_left, int window_right, float softcap, "
         "bool rotary_interleaved, int num_splits, *, str? _path=None");
  library.impl(front, c10::DispatchKey::CompositeImplicitAutograd, TORCH_FN(flash_attn_with_kvcache));
  register_cast_to_cache<c10::DispatchKey::AutocastCPU>(library, front);
  register_cast_to_cache<c10::DispatchKey::AutocastCUDA>(library, front);

  for (const auto& [name, writes] : {std::pair("_cache_attend", false), {"_cache_append_attend", true}}) {
    define(library, name, writes,
           "float? scale, int window_left, int window_right, float softcap, bool rotary_interleaved, "
           "int num_splits, str path");
    library.impl(name, c10::DispatchKey::CUDA, TORCH_FN(cache_kernel));
    register_autograd_shortcut(library, name);
  }
}

}  // namespace hipattn::ops
