// Plans and launches an append to a key cache, and attention over that cache.
#include "hipattn/kv_cache.h"

#include "host/attention/inputs.h"
#include "host/attention/launch.h"
#include "host/kv_cache/checks.h"
#include "host/kv_cache/row_copies.h"
#include "host/rotary/tables.h"

namespace hipattn {
namespace {

// Attention's plan has the rest.
void check_against_plan(const KvCacheParams& params, const KvCachePlan& plan, const Device& device) {
  const KvCacheParams& planned = plan.basis.params;
  host::LaunchChecker check(plan.basis.device, device);
  check.input("new_k", planned.new_k, params.new_k);
  check.input("new_v", planned.new_v, params.new_v);
  check.input("rotary_cos", planned.rotary_cos, params.rotary_cos);
  check.input("rotary_sin", planned.rotary_sin, params.rotary_sin);
  check.option("rotary_interleaved", planned.rotary_interleaved, params.rotary_interleaved);
  check.option("appended_keys", planned.appended_keys, params.appended_keys);
}

int rotated_columns(const KvCacheParams& params) {
  return params.rotary_cos ? static_cast<int>(2 * params.rotary_cos->size[1]) : 0;
}

// Attention finds the rotated queries at the start of the workspace.
int64_t rotated_query_bytes(const KvCacheParams& params) {
  return rotated_columns(params) == 0 ? 0 : host::padded_bytes(params.q);
}

AttentionParams attention_params(const KvCacheParams& params) {
  AttentionParams attention = static_cast<const AttentionParams&>(params);
  attention.is_cache = true;
  if (params.new_k) attention.appended_keys = params.new_k->size[1];
  return attention;
}

// Returns the number of workgroups.
int64_t set_copies(kernels::AppendArgs& args, const KvCacheParams& params, void* workspace) {
  if (!params.new_k || !params.new_v) return 0;
  auto& [queries, keys, values] = args.copies;
  if (rotated_columns(params) > 0) {
    queries = host::row_copy(params.q, host::padded_like(params.q, workspace));
    queries.rotated_columns = rotated_columns(params);
    queries.position_step = params.window_left >= 0 || params.window_right >= 0 ? 1 : 0;
  }
  keys = host::cache_copy(*params.new_k, params.k, params.k_descale);
  keys.rotated_columns = rotated_columns(params);
  values = host::cache_copy(*params.new_v, params.v, params.v_descale);
  return host::number_workgroups(args);
}

}  // namespace

KvCachePlan plan_kv_cache(const KvCacheParams& params, const Device& device, KernelPath path) {
  host::check_kv_cache_params(params);
  KvCachePlan plan{.attention = plan_attention(attention_params(params), device, path),
                   .basis = {host::device_for_path(device, path), params}};
  kernels::AppendArgs args{};
  plan.append = host::append_launch(params.q.dtype, set_copies(args, params, nullptr));
  plan.workspace_bytes = rotated_query_bytes(params) + plan.attention.workspace_bytes;
  return plan;
}

Explanation explain_kv_cache(const KvCacheParams& params, const Device& device, KernelPath path) {
  const KvCachePlan plan = plan_kv_cache(params, device, path);
  Explanation explanation = explain_attention(attention_params(params), device, path);
  if (plan.append.workgroups > 0) explanation.launches.insert(explanation.launches.begin(), plan.append);
  explanation.workspace_bytes = plan.workspace_bytes;
  return explanation;
}

void launch_kv_cache(const KvCacheParams& params, const KvCachePlan& plan, void* workspace, Queue& queue) {
  check_against_plan(params, plan, queue.device());
  AttentionParams attention = attention_params(params);
  host::check_attention_launch(attention, plan.attention, queue.device());
  host::require_workspace(workspace, plan.workspace_bytes);
  if (plan.append.workgroups > 0) {
    host::require_separate_caches(params);
    kernels::AppendArgs args{};
    set_copies(args, params, workspace);
    args.batch = host::batch_args(attention);
    if (params.rotary_cos && params.rotary_sin)
      args.rotary = host::rotary_tables(*params.rotary_cos, *params.rotary_sin, params.rotary_interleaved);
    // A call that throws must not have written to the cache.
    queue.prepare(plan.attention.work_list);
    queue.prepare(plan.attention.forward);
    queue.prepare(plan.attention.merge);
    queue.launch(plan.append, &args);
  }
  const int64_t query_bytes = rotated_query_bytes(params);
  if (query_bytes > 0) attention.q = host::padded_like(params.q, workspace);
  host::enqueue_attention(attention, plan.attention, static_cast<char*>(workspace) + query_bytes, queue);
}

}  // namespace hipattn
