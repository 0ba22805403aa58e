// Plans and launches an append to slots that the caller names.
#include "hipattn/kv_cache.h"
#include "host/kv_cache/checks.h"
#include "host/kv_cache/row_copies.h"

namespace hipattn {
namespace {

// The kernel takes each token that has a slot for a sequence of its own.
TensorView<4> as_sequences(const TensorView<3>& tokens, int64_t slots) {
  return {tokens.data,
          tokens.dtype,
          {slots, 1, tokens.size[1], tokens.size[2]},
          {tokens.stride[0], 0, tokens.stride[1], tokens.stride[2]}};
}

kernels::AppendArgs append_args(const SlotAppendParams& params) {
  const TensorView<1>& slots = params.slots;
  kernels::AppendArgs args{};
  auto& [queries, keys, values] = args.copies;
  keys = host::cache_copy(as_sequences(params.new_k, slots.size[0]), params.k, params.k_descale);
  values = host::cache_copy(as_sequences(params.new_v, slots.size[0]), params.v, params.v_descale);
  args.slots = {slots.data, slots.stride[0], slots.dtype};
  args.batch.key_capacity = static_cast<int>(params.k.size[0] * params.k.size[1]);
  args.batch.page_size = kernels::Divisor::of(static_cast<int>(params.k.size[1]));
  return args;
}

}  // namespace

SlotAppendPlan plan_slot_append(const SlotAppendParams& params, const Device& device, KernelPath path) {
  host::check_slot_append_inputs(host::CppApi(), params);
  kernels::AppendArgs args = append_args(params);
  return {.append = host::append_launch(params.new_k.dtype, host::number_workgroups(args)),
          .basis = {host::device_for_path(device, path), params}};
}

Explanation explain_slot_append(const SlotAppendParams& params, const Device& device, KernelPath path) {
  const Launch append = plan_slot_append(params, device, path).append;
  Explanation explanation;
  if (append.workgroups > 0) explanation.launches = {append};
  return explanation;
}

void launch_slot_append(const SlotAppendParams& params, const SlotAppendPlan& plan, void* /*workspace*/,
                        Queue& queue) {
  const SlotAppendParams& planned = plan.basis.params;
  host::LaunchChecker check(plan.basis.device, queue.device());
  check.input("new_k", planned.new_k, params.new_k);
  check.input("new_v", planned.new_v, params.new_v);
  check.input("slots", planned.slots, params.slots);
  check.input("k_descale", planned.k_descale, params.k_descale);
  check.input("v_descale", planned.v_descale, params.v_descale);
  check.input("k", planned.k, params.k);
  check.input("v", planned.v, params.v);
  if (plan.append.workgroups == 0) return;
  host::require_separate_caches(params);
  kernels::AppendArgs args = append_args(params);
  host::number_workgroups(args);
  queue.launch(plan.append, &args);
}

}  // namespace hipattn
