// Plans and launches the quantising of keys into fp8 records.
#include "host/attention/inputs.h"
#include "host/common/overlap.h"
#include "host/sparse/checks.h"
#include "host/sparse/inputs.h"

namespace hipattn {

RecordAppendPlan plan_record_append(const RecordAppendParams& params, const Device& device, KernelPath path) {
  host::check_record_append_inputs(host::CppApi(), params);
  return {.append = {{"hip/sparse/record_append.h", "RecordAppend", DType::bf16},
                     params.slots.size[0],
                     kernels::kRecordAppendThreads},
          .basis = {host::device_for_path(device, path), params}};
}

Explanation explain_record_append(const RecordAppendParams& params, const Device& device, KernelPath path) {
  const char* const reason = "an append multiplies no matrices";
  return host::explain_plan(path, KernelPath::scalar, {reason, reason}, 0,
                            {plan_record_append(params, device, path).append});
}

void launch_record_append(const RecordAppendParams& params, const RecordAppendPlan& plan, void* /*workspace*/,
                          Queue& queue) {
  const auto& [keys, cache, slots] = params;
  host::LaunchChecker check(plan.basis.device, queue.device());
  check.input("new_k", plan.basis.params.new_k, keys);
  check.input("slots", plan.basis.params.slots, slots);
  check.input("k", plan.basis.params.k, cache);
  if (plan.append.workgroups == 0) return;
  host::require_own_memory({host::footprint_of("k_cache", cache)},
                           {host::footprint_of("k", keys), host::footprint_of("slot_mapping", slots)});
  const kernels::RecordAppendArgs args{host::heads_view({keys.data,
                                                         keys.dtype,
                                                         {1, keys.size[0], 1, keys.size[1]},
                                                         {0, keys.stride[0], 0, keys.stride[1]}}),
                                       host::heads_view(cache),
                                       slots.data,
                                       slots.stride[0],
                                       slots.dtype == DType::i64,
                                       static_cast<int>(keys.size[1]),
                                       static_cast<int>(cache.size[0] * cache.size[1]),
                                       kernels::Divisor::of(static_cast<int>(cache.size[1])),
                                       host::has_whole_records(cache)};
  queue.launch(plan.append, &args);
}

}  // namespace hipattn
