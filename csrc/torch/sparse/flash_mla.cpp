// The ops below FlashMLA's functions and hipattn.append_mla_cache. `_flash_mla` and `_append_mla_cache` have
// the part of public ops, and call `_mla_forward` and `_record_append`.
#include "host/sparse/checks.h"
#include "torch/common/written.h"
#include "torch/sparse/inputs.h"

namespace hipattn::ops {
namespace {

// With pages it is flash_mla_with_kvcache, and without them flash_mla_sparse_fwd on a batch of one.
struct FlashMlaArguments : SparseInputs {
  int64_t value_size = 0;

  template <class Visit>
  void for_each_field(const Visit& visit) {
    visit("q", q);
    visit("k", k);
    visit("indices", indices);
    visit("lengths", lengths);
    visit("extra_k", extra_k);
    visit("extra_indices", extra_indices);
    visit("extra_lengths", extra_lengths);
    visit("block_table", block_table);
    visit("sinks", sinks);
    visit("scale", scale);
    visit("value_size", value_size);
    visit("is_paged", is_paged);
    visit("causal", causal);
  }

  host::SparseNames names() const {
    if (!is_paged) return {"kv", "attn_sink", "sm_scale", "topk_length", "d_v"};
    return {"k_cache",
            "attn_sink",
            "softmax_scale",
            block_table ? "cache_seqlens" : "topk_length",
            "head_dim_v",
            "extra_k_cache",
            "extra_indices_in_kvcache",
            "extra_topk_length"};
  }
};

using ThreeTensors = std::tuple<at::Tensor, at::Tensor, at::Tensor>;

// Gives out, lse and max_logits. With pages, the last is empty. Without, the last two are [batch, tokens,
// heads].
ThreeTensors mla_forward_kernel(const FlashMlaArguments& inputs, const std::string& path) {
  const Call call(inputs.is_paged ? "flash_mla_with_kvcache" : "flash_mla_sparse_fwd", "q", inputs.q);
  SparseAttentionParams params;
  view_sparse_inputs(call, inputs, params);
  params.has_flash_mla_lse = true;
  params.skips_past_end = !inputs.is_paged;
  const auto [batch, tokens, heads, head_size] = params.q.size;
  const std::array rows =
      inputs.is_paged ? std::array{batch, heads, tokens} : std::array{batch, tokens, heads};
  at::Tensor out = call.output({batch, tokens, heads, inputs.value_size}, inputs.q.scalar_type());
  at::Tensor lse = call.output(rows, at::kFloat);
  at::Tensor max_logits =
      call.output(inputs.is_paged ? at::IntArrayRef{0} : at::IntArrayRef(rows), at::kFloat);
  params.out = call.view<4>("out", out);
  params.lse = call.view<3>("lse", inputs.is_paged ? lse : lse.transpose(1, 2));
  if (!inputs.is_paged) params.max_logits = call.view<3>("max_logits", max_logits.transpose(1, 2));
  call.run(params, path_named(path), plan_sparse_attention, explain_sparse_attention,
           launch_sparse_attention);
  return {std::move(out), std::move(lse), std::move(max_logits)};
}

ThreeTensors flash_mla(FlashMlaArguments&& inputs, const std::optional<std::string>& path) {
  static const c10::OperatorHandle forward = find_op("hipattn::_mla_forward");
  host::check_sparse_inputs(TorchApi{"q", inputs.q}, inputs, inputs.value_size, inputs.names());
  const torch::jit::Stack results = call_op(forward, std::move(inputs), resolve_path(path));
  return {results[0].toTensor(), results[1].toTensor(), results[2].toTensor()};
}

// Members have the names of hipattn::RecordAppendParams.
struct RecordAppendArguments : ArgumentStruct {
  at::Tensor new_k, k, slots;
  bool is_fnuz = false;

  template <class Visit>
  void for_each_field(const Visit& visit) {
    visit("k", new_k);
    visit("k_cache", k);
    visit("slot_mapping", slots);
    visit("is_fnuz", is_fnuz);
  }

  // torch.compile can't follow a write through a view of another type, so the ops take the bytes as they are.
  RecordAppendArguments with_typed_codes() const {
    RecordAppendArguments typed = *this;
    if (k.defined() && k.element_size() == 1)
      typed.k = k.view(is_fnuz ? at::kFloat8_e4m3fnuz : at::kFloat8_e4m3fn);
    return typed;
  }
};

std::tuple<> record_append_kernel(const RecordAppendArguments& inputs, const std::string& path) {
  const Call call("append_mla_cache", "k", inputs.new_k);
  inputs.k.mutable_data_ptr();  // a cache that shares its memory until it is written gets its own here
  const RecordAppendParams params{call.view<2>("k", inputs.new_k),
                                  call.view<4>("k_cache", inputs.with_typed_codes().k),
                                  call.view<1>("slot_mapping", inputs.slots)};
  call.run(params, path_named(path), plan_record_append, explain_record_append, launch_record_append);
  return {};
}

std::tuple<> append_mla_cache(RecordAppendArguments&& inputs, const std::optional<std::string>& path) {
  static const c10::OperatorHandle append = find_op("hipattn::_record_append");
  const c10::NoGradGuard no_history;
  require_strided("k_cache", inputs.k);
  host::check_record_append_inputs(TorchApi{"k", inputs.new_k}, inputs.with_typed_codes());
  const at::Tensor cache = inputs.k;
  call_op(append, std::move(inputs), resolve_path(path));
  note_written(cache);
  return {};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(hipattn, library) {
  const auto composite = c10::DispatchKey::CompositeImplicitAutograd;
  const std::string inputs = "(" + schema_of<FlashMlaArguments>(), results = " -> (Tensor, Tensor, Tensor)";
  define_op(library, "_flash_mla" + inputs + ", *, str? _path=None)" + results);
  register_kernel(library, "_flash_mla", composite, flash_mla);
  define_op(library, "_mla_forward" + inputs + ", str path)" + results);
  register_kernel(library, "_mla_forward", c10::DispatchKey::CUDA, mla_forward_kernel);
  register_autograd_shortcut(library, "_mla_forward");

  const std::string appended = "(" + schema_of<RecordAppendArguments>({{}, {}, {"k_cache"}});
  define_op(library, "_append_mla_cache" + appended + ", *, str? _path=None) -> ()");
  register_kernel(library, "_append_mla_cache", composite, append_mla_cache);
  define_op(library, "_record_append" + appended + ", str path) -> ()");
  register_kernel(library, "_record_append", c10::DispatchKey::CUDA, record_append_kernel);
  register_autograd_shortcut(library, "_record_append");
}

}  // namespace hipattn::ops
