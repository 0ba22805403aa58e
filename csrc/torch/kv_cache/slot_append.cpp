// The ops below hipattn.append_kv_cache. `_append_kv_cache` has the part of a public op, and calls
// `_slot_append`.
#include "hipattn/kv_cache.h"
#include "host/kv_cache/checks.h"
#include "torch/common/cache_autocast.h"
#include "torch/common/written.h"

namespace hipattn::ops {
namespace {

// Members have the names of hipattn::SlotAppendParams.
struct SlotAppendArguments : ArgumentStruct {
  at::Tensor new_k, new_v, k, v, slots;
  OptionalTensor k_descale, v_descale;

  template <class Visit>
  void for_each_field(const Visit& visit) {
    visit("k", new_k);
    visit("v", new_v);
    visit("k_cache", k);
    visit("v_cache", v);
    visit("slot_mapping", slots);
    visit("k_descale", k_descale);
    visit("v_descale", v_descale);
  }
};

std::tuple<> slot_append_kernel(const SlotAppendArguments& inputs, const std::string& path) {
  const Call call("append_kv_cache", "k", inputs.new_k);
  // A cache that shares its memory until it is written gets its own here.
  inputs.k.mutable_data_ptr();
  inputs.v.mutable_data_ptr();
  SlotAppendParams params{call.view<3>("k", inputs.new_k), call.view<3>("v", inputs.new_v),
                          call.view<4>("k_cache", inputs.k), call.view<4>("v_cache", inputs.v),
                          call.view<1>("slot_mapping", inputs.slots)};
  const std::array size{params.slots.size[0], params.k.size[2]};
  if (inputs.k_descale) params.k_descale = call.broadcast_view<2>("k_descale", *inputs.k_descale, size);
  if (inputs.v_descale) params.v_descale = call.broadcast_view<2>("v_descale", *inputs.v_descale, size);
  call.run(params, path_named(path), plan_slot_append, explain_slot_append, launch_slot_append);
  return {};
}

std::tuple<> append_kv_cache(SlotAppendArguments&& inputs, const std::optional<std::string>& path) {
  static const c10::OperatorHandle append = find_op("hipattn::_slot_append");
  host::check_slot_append_inputs(TorchApi{"k", inputs.new_k}, inputs);
  const std::array caches{inputs.k, inputs.v};
  const c10::NoGradGuard no_history;
  call_op(append, std::move(inputs), resolve_path(path));
  std::for_each(caches.begin(), caches.end(), note_written);
  return {};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(hipattn, library) {
  const std::string inputs = "(" + schema_of<SlotAppendArguments>({{}, {}, {"k_cache", "v_cache"}});
  define_op(library, "_append_kv_cache" + inputs + ", *, str? _path=None) -> ()");
  register_kernel(library, "_append_kv_cache", c10::DispatchKey::CompositeImplicitAutograd, append_kv_cache);
  register_autocast(library, "_append_kv_cache", cast_to_cache("k_cache", {"k", "v"}));

  define_op(library, "_slot_append" + inputs + ", str path) -> ()");
  register_kernel(library, "_slot_append", c10::DispatchKey::CUDA, slot_append_kernel);
  register_autograd_shortcut(library, "_slot_append");
}

}  // namespace hipattn::ops
