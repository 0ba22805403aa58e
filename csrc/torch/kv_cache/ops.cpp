// The ops below hipattn.flash_attn_with_kvcache. `_flash_attn_with_kvcache` has the part of a public op. It
// calls `_cache_append_attend`, which writes the caches, or else `_cache_attend`, which promises not to.
#include "hipattn/kv_cache.h"

#include <ATen/ops/full.h>

#include <array>
#include <string>
#include <tuple>

#include "host/kv_cache/checks.h"
#include "torch/attention/options.h"

namespace hipattn::ops {
namespace {

using at::Tensor;
using Outputs = std::tuple<Tensor, Tensor>;

// Members have the names of hipattn::KvCacheParams, and the schema has flash-attn's. Among the options,
// seqlens_k is its cache_seqlens.
struct KvCacheArguments : AttentionArguments {
  OptionalTensor new_k, new_v, rotary_cos, rotary_sin;
  bool rotary_interleaved = true;
  int64_t key_splits = 0;

  template <class Visit>
  void for_each_field(const Visit& visit) {
    visit("q", q);
    visit("k_cache", k);
    visit("v_cache", v);
    visit("k", new_k);
    visit("v", new_v);
    visit("rotary_cos", rotary_cos);
    visit("rotary_sin", rotary_sin);
    visit("cache_batch_idx", cache_index);
    visit("cache_leftpad", left_padding);
    visit("block_table", block_table);
    visit("rotary_interleaved", rotary_interleaved);
    visit("num_splits", key_splits);
    AttentionOptions::for_each_field(visit);
  }
};

Outputs cache_kernel(const KvCacheArguments& inputs, const std::string& path) {
  const Call call("flash_attn_with_kvcache", "q", inputs.q);
  if (inputs.new_k) {
    // A cache that shares its memory until it is written gets its own here.
    inputs.k.mutable_data_ptr();
    inputs.v.mutable_data_ptr();
  }
  KvCacheParams params;
  params.is_cache = true;
  params.q = call.view<4>("q", inputs.q);
  params.k = call.view<4>("k_cache", inputs.k);
  params.v = call.view<4>("v_cache", inputs.v);
  const auto [batch, queries, heads, head_size] = params.q.size;
  // Without an index, the first sequences of a larger cache are used, and the rest may overlap anything.
  if (!inputs.cache_index && !inputs.block_table) {
    for (TensorView<4>* cache : {&params.k, &params.v}) cache->size[0] = std::min(cache->size[0], batch);
  }
  params.new_k = call.view<4>("k", inputs.new_k);
  params.new_v = call.view<4>("v", inputs.new_v);
  params.rotary_cos = call.view<2>("rotary_cos", inputs.rotary_cos);
  params.rotary_sin = call.view<2>("rotary_sin", inputs.rotary_sin);
  params.cache_index = call.view<1>("cache_batch_idx", inputs.cache_index);
  params.left_padding = call.view<1>("cache_leftpad", inputs.left_padding);
  params.block_table = call.view<2>("block_table", inputs.block_table);
  params.rotary_interleaved = inputs.rotary_interleaved;
  params.key_splits = static_cast<int>(inputs.key_splits);
  inputs.copy_to(params, call);

  Tensor out = call.output({batch, queries, heads, params.v.size[3]}, inputs.q.scalar_type());
  Tensor lse = call.output({batch, heads, queries}, at::kFloat);
  params.out = call.view<4>("out", out);
  params.lse = call.view<3>("lse", lse);
  call.run(params, path_named(path), plan_kv_cache, explain_kv_cache, launch_kv_cache);
  return {std::move(out), std::move(lse)};
}

// `length` is cache_seqlens where that is one number.
Outputs flash_attn_with_kvcache(KvCacheArguments&& inputs, const std::optional<c10::SymInt>& length,
                                const std::optional<std::string>& path) {
  host::check_kv_cache_inputs(TorchApi{"q", inputs.q}, inputs, length);
  if (length) {
    inputs.seqlens_k = at::full_symint({inputs.q.sym_size(0)}, *length, inputs.q.options().dtype(at::kInt));
  }
  static const c10::OperatorHandle attend = find_op("hipattn::_cache_attend");
  static const c10::OperatorHandle append_attend = find_op("hipattn::_cache_append_attend");
  const bool appends = inputs.new_k.has_value();
  const std::array caches{inputs.k, inputs.v};
  torch::jit::Stack results =
      call_op(appends ? append_attend : attend, std::move(inputs), resolve_path(path));
  for (const Tensor& cache : caches) {
    // autograd must notice if it had saved the old values, and torch bumps no version for a C++ custom op.
    if (appends && !Call::explaining() && !cache.is_inference()) cache.unsafeGetTensorImpl()->bump_version();
  }
  return {std::move(results[0]).toTensor(), std::move(results[1]).toTensor()};
}

// A converted cache would be a copy, and lose what is appended. So q, k and v take the cache's type.
void cast_to_cache(const BoxedCall& call, c10::DeviceType /*device*/) {
  const auto is_castable = [](const c10::IValue& value) {
    const at::ScalarType type = value.isTensor() ? value.toTensor().scalar_type() : at::ScalarType::Undefined;
    return type == at::kHalf || type == at::kBFloat16 || type == at::kFloat;
  };
  const c10::IValue& cache = call.argument("k_cache");
  for (const char* name : {"q", "k", "v"}) {
    c10::IValue& value = call.argument(name);
    if (is_castable(cache) && is_castable(value)) value = value.toTensor().to(cache.toTensor().scalar_type());
  }
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(hipattn, library) {
  const std::vector<std::string_view> caches{"k_cache", "v_cache"};
  const char* const front = "_flash_attn_with_kvcache";
  define_op(library, host::join(front, "(", schema_of<KvCacheArguments>({"k", "causal_top_left", caches}),
                                ", SymInt? length=None, str? _path=None) -> (Tensor out, Tensor lse)"));
  register_kernel(library, front, c10::DispatchKey::CompositeImplicitAutograd, flash_attn_with_kvcache);
  register_autocast(library, front, cast_to_cache);

  for (const auto& [name, format] :
       {std::pair("_cache_attend", SchemaFormat{}), {"_cache_append_attend", {{}, {}, caches}}}) {
    define_op(library, host::join(name, "(", schema_of<KvCacheArguments>(format),
                                  ", str path) -> (Tensor out, Tensor lse)"));
    register_kernel(library, name, c10::DispatchKey::CUDA, cache_kernel);
    register_autograd_shortcut(library, name);
  }
}

}  // namespace hipattn::ops
