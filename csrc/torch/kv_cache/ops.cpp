// The ops below hipattn.flash_attn_with_kvcache. `_flash_attn_with_kvcache` has the part of a public op. It
// calls `_cache_append_attend`, which writes the caches, or else `_cache_attend`, which promises not to. Each
// of the three has a twin, named with `_out`, that writes the caller's `out`.
#include "hipattn/kv_cache.h"

#include <ATen/ops/full.h>

#include <array>
#include <string>
#include <tuple>

#include "host/kv_cache/checks.h"
#include "torch/attention/options.h"
#include "torch/common/cache_autocast.h"
#include "torch/common/written.h"

namespace hipattn::ops {
namespace {

using at::Tensor;
using Outputs = std::tuple<Tensor, Tensor>;

constexpr const char* kPublicName = "flash_attn_with_kvcache";

// Members have the names of hipattn::KvCacheParams, and the schema has flash-attn's. Among the options,
// seqlens_k is its cache_seqlens.
struct KvCacheArguments : AttentionArguments {
  OptionalTensor new_k, new_v, rotary_cos, rotary_sin;
  bool rotary_interleaved = true;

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
    AttentionOptions::for_each_field(visit);
    for_each_serving_field(visit);
  }
};

// Gives lse.
Tensor run_on_cache(const KvCacheArguments& inputs, const Call& call, const Tensor& out,
                    const std::string& path) {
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
  inputs.copy_to(params, call);
  inputs.copy_serving_fields_to(params, call);

  Tensor lse = call.output({batch, heads, queries}, at::kFloat);
  params.out = call.view<4>("out", out);
  params.lse = call.view<3>("lse", lse);
  call.run(params, path_named(path), plan_kv_cache, explain_kv_cache, launch_kv_cache);
  return lse;
}

Outputs cache_kernel(const KvCacheArguments& inputs, const std::string& path) {
  const Tensor& q = inputs.q;
  const Call call(kPublicName, "q", q);
  const Tensor out = call.output({q.size(0), q.size(1), q.size(2), inputs.v.size(3)}, q.scalar_type());
  return {out, run_on_cache(inputs, call, out, path)};
}

std::tuple<Tensor> cache_kernel_out(KvCacheArguments&& inputs, const Tensor& out, const std::string& path) {
  const Call call(kPublicName, "q", inputs.q);
  claim_written(inputs, {{"out", out}});
  return {run_on_cache(inputs, call, out, path)};
}

// `length` is cache_seqlens where that is one number.
void check_and_fill_lengths(KvCacheArguments& inputs, const std::optional<c10::SymInt>& length) {
  host::check_kv_cache_inputs(TorchApi{"q", inputs.q}, inputs, length);
  if (length) {
    inputs.seqlens_k = at::full_symint({inputs.q.sym_size(0)}, *length, inputs.q.options().dtype(at::kInt));
  }
}

// `ops` are the one that only attends, and the one that appends first.
template <class... Rest>
torch::jit::Stack call_private(const std::array<c10::OperatorHandle, 2>& ops, KvCacheArguments&& inputs,
                               const Rest&... rest) {
  const bool appends = inputs.new_k.has_value();
  const std::array caches{inputs.k, inputs.v};
  torch::jit::Stack results = call_op(ops.at(appends ? 1 : 0), std::move(inputs), rest...);
  if (appends) std::for_each(caches.begin(), caches.end(), note_written);
  return results;
}

Outputs flash_attn_with_kvcache(KvCacheArguments&& inputs, const std::optional<c10::SymInt>& length,
                                const std::optional<std::string>& path) {
  static const std::array ops{find_op("hipattn::_cache_attend"), find_op("hipattn::_cache_append_attend")};
  check_and_fill_lengths(inputs, length);
  torch::jit::Stack results = call_private(ops, std::move(inputs), resolve_path(path));
  return {std::move(results[0]).toTensor(), std::move(results[1]).toTensor()};
}

std::tuple<Tensor> flash_attn_with_kvcache_out(KvCacheArguments&& inputs,
                                               const std::optional<c10::SymInt>& length,
                                               const std::optional<std::string>& path, const Tensor& out) {
  static const std::array ops{find_op("hipattn::_cache_attend_out"),
                              find_op("hipattn::_cache_append_attend_out")};
  check_and_fill_lengths(inputs, length);
  check_out(inputs, out, inputs.q, inputs.v.sym_size(3));
  torch::jit::Stack results = call_private(ops, std::move(inputs), out, resolve_path(path));
  note_written(out);
  return {std::move(results[0]).toTensor()};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(hipattn, library) {
  const std::vector<std::string_view> caches{"k_cache", "v_cache"};
  const std::string front = "_flash_attn_with_kvcache", front_out = front + "_out";
  const std::string arguments = "(" + schema_of<KvCacheArguments>({"k", "causal_top_left", caches}) +
                                ", SymInt? length=None, str? _path=None";
  constexpr auto kComposite = c10::DispatchKey::CompositeImplicitAutograd;
  define_op(library, front + arguments + ") -> (Tensor out, Tensor lse)");
  register_kernel(library, front.c_str(), kComposite, flash_attn_with_kvcache);
  define_op(library, front_out + arguments + ", Tensor(out!) out) -> Tensor");
  register_kernel(library, front_out.c_str(), kComposite, flash_attn_with_kvcache_out);
  for (const std::string& name : {front, front_out})
    register_autocast(library, name.c_str(), cast_to_cache("k_cache", {"q", "k", "v"}));

  for (const auto& [name, format] : {std::pair<std::string, SchemaFormat>("_cache_attend", {}),
                                     {"_cache_append_attend", {{}, {}, caches}}}) {
    const std::string inputs = "(" + schema_of<KvCacheArguments>(format), name_out = name + "_out";
    define_op(library, host::join(name, inputs, ", str path) -> (Tensor out, Tensor lse)"));
    register_kernel(library, name.c_str(), c10::DispatchKey::CUDA, cache_kernel);
    define_op(library, host::join(name_out, inputs, ", Tensor(out!) out, str path) -> Tensor"));
    register_kernel(library, name_out.c_str(), c10::DispatchKey::CUDA, cache_kernel_out);
    for (const std::string& each : {name, name_out}) register_autograd_shortcut(library, each.c_str());
  }
}

}  // namespace hipattn::ops
