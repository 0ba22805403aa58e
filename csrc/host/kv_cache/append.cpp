// Plans and launches an append to a key cache, and attention over that cache.
#include "hipattn/kv_cache.h"

#include <algorithm>

#include "hip/kv_cache/args.h"
#include "host/attention/inputs.h"
#include "host/attention/launch.h"
#include "host/common/checks.h"
#include "host/common/overlap.h"
#include "host/common/plan_basis.h"

namespace hipattn {
namespace {

using host::require;
using host::require_tensor;
using kernels::ceil_div;
using kernels::Divisor;
using kernels::RowCopy;

void check_cache(const KvCacheParams& params) {
  require(params.appended_keys == 0, "appended_keys must be 0, as new_k gives it, but is ",
          params.appended_keys);
  require(!params.offsets_q && !params.seqlens_q, "a cache takes no offsets_q and no seqlens_q");
  require(!params.out_residual && !params.softmax_state,
          "a cache has no backward pass, and so takes no out_residual and no softmax_state");
  require(!params.block_table || params.k.size[1] % kPageSizeMultiple == 0,
          "the page size of k must be a multiple of ", kPageSizeMultiple, ", but is ", params.k.size[1]);
  require(params.new_k.has_value() == params.new_v.has_value(), "new_k and new_v go together");
  if (!params.new_k || !params.new_v) return;
  require(params.seqlens_k.has_value(), "new_k needs seqlens_k");
  std::array<int64_t, 4> size{params.q.size[0], params.new_k->size[1], params.k.size[2], params.k.size[3]};
  require_tensor("new_k", *params.new_k, params.q.dtype, size);
  size[3] = params.v.size[3];
  require_tensor("new_v", *params.new_v, params.q.dtype, size);
}

void check_rotary(const KvCacheParams& params) {
  require(params.rotary_cos.has_value() == params.rotary_sin.has_value(),
          "rotary_cos and rotary_sin go together");
  if (!params.rotary_cos || !params.rotary_sin) return;
  const TensorView<2>& cos = *params.rotary_cos;
  require(params.new_k.has_value(), "rotary_cos needs new_k");
  require(cos.dtype == params.q.dtype || cos.dtype == DType::f32, "rotary_cos must be f32 or have q's type, ",
          params.q.dtype, ", but is ", cos.dtype);
  const int64_t positions = std::max<int64_t>(1, host::key_capacity(params));
  require(cos.size[0] >= positions && 2 * cos.size[1] <= params.q.size[3], "rotary_cos must have at least ",
          positions, " rows and at most ", params.q.size[3] / 2, " columns, but has shape ", cos.size);
  require_tensor("rotary_sin", *params.rotary_sin, cos.dtype, cos.size);
}

// Attention's plan has the rest.
template <class Visitor>
void list_own_params(const KvCacheParams& params, Visitor visitor) {
  visitor.input("new_k", params.new_k);
  visitor.input("new_v", params.new_v);
  visitor.input("rotary_cos", params.rotary_cos);
  visitor.input("rotary_sin", params.rotary_sin);
  visitor.option("rotary_interleaved", params.rotary_interleaved);
  visitor.option("appended_keys", params.appended_keys);
}

int rotated_columns(const KvCacheParams& params) {
  return params.rotary_cos ? static_cast<int>(2 * params.rotary_cos->size[1]) : 0;
}

// Where attention finds the queries when they are rotated. Rows are padded to whole chunks.
TensorView<4> rotated_queries(const KvCacheParams& params, void* workspace) {
  const int64_t chunk = kernels::kChunkBytes / element_bytes(params.q.dtype);
  std::array<int64_t, 4> padded = params.q.size;
  padded[3] = ceil_div(padded[3], chunk) * chunk;
  TensorView<4> view = dense_view<4>(workspace, params.q.dtype, padded);
  view.size = params.q.size;
  return view;
}

int64_t rotated_query_bytes(const KvCacheParams& params) {
  if (rotated_columns(params) == 0) return 0;
  return params.q.size[0] * rotated_queries(params, nullptr).stride[0] * element_bytes(params.q.dtype);
}

AttentionParams attention_params(const KvCacheParams& params) {
  AttentionParams attention = static_cast<const AttentionParams&>(params);
  attention.is_cache = true;
  if (params.new_k) attention.appended_keys = params.new_k->size[1];
  return attention;
}

RowCopy row_copy(const TensorView<4>& from, const TensorView<4>& to, int rotated_columns) {
  RowCopy copy{};
  if (from.numel() == 0) return copy;
  const auto& [batch, tokens, heads, columns] = from.size;
  host::require_count("the number of rows to append or rotate", host::product_of({batch, tokens, heads}));
  copy.from = host::heads_view(from);
  copy.to = host::heads_view(to);
  copy.heads = Divisor::of(static_cast<int>(heads));
  copy.tokens = Divisor::of(static_cast<int>(tokens));
  copy.rows = static_cast<int>(batch * tokens * heads);
  copy.columns = static_cast<int>(columns);
  copy.rotated_columns = rotated_columns;
  copy.position_step = 1;
  while (kernels::kChunkBytes << copy.row_shift < columns * element_bytes(from.dtype)) ++copy.row_shift;
  return copy;
}

// Returns the number of blocks.
int64_t set_copies(kernels::AppendArgs& args, const KvCacheParams& params, void* workspace) {
  if (!params.new_k || !params.new_v) return 0;
  auto& [queries, keys, values] = args.copies;
  if (rotated_columns(params) > 0) {
    queries = row_copy(params.q, rotated_queries(params, workspace), rotated_columns(params));
    queries.position_step = params.window_left >= 0 || params.window_right >= 0 ? 1 : 0;
  }
  keys = row_copy(*params.new_k, params.k, rotated_columns(params));
  values = row_copy(*params.new_v, params.v, 0);
  keys.into_cache = values.into_cache = true;

  int64_t blocks = 0;
  for (RowCopy& copy : args.copies) {
    copy.first_block = static_cast<unsigned>(blocks);
    blocks += copy.blocks();
  }
  host::require_count("the number of workgroups", blocks);
  return blocks;
}

kernels::RotaryArgs rotary_args(const KvCacheParams& params) {
  if (!params.rotary_cos || !params.rotary_sin) return {};
  const TensorView<2>&cos = *params.rotary_cos, &sin = *params.rotary_sin;
  return {{cos.data, cos.stride[0], cos.stride[1]},
          {sin.data, sin.stride[0], sin.stride[1]},
          cos.dtype,
          static_cast<int>(std::min(cos.size[0], host::kMaxCount)),
          params.rotary_interleaved,
          host::has_aligned_runs(cos, 1) && host::has_aligned_runs(sin, 1)};
}

// Workgroups read and write in no order, so what the append writes may be nothing else that the call uses.
void require_separate_caches(const KvCacheParams& params) {
  using host::footprint_of;
  const host::Footprint keys = footprint_of("k_cache", params.k), values = footprint_of("v_cache", params.v);
  host::require_own_memory(
      {keys, values},
      {footprint_of("q", params.q), footprint_of("k", params.new_k), footprint_of("v", params.new_v),
       footprint_of("rotary_cos", params.rotary_cos), footprint_of("rotary_sin", params.rotary_sin),
       footprint_of("cache_seqlens", params.seqlens_k), footprint_of("cache_batch_idx", params.cache_index),
       footprint_of("cache_leftpad", params.left_padding), footprint_of("block_table", params.block_table),
       footprint_of("alibi_slopes", params.alibi_slopes), footprint_of("sinks", params.sinks)});
}

}  // namespace

KvCachePlan plan_kv_cache(const KvCacheParams& params, const Device& device, KernelPath path) {
  check_cache(params);
  KvCachePlan plan{plan_attention(attention_params(params), device, path), 0, {}, {}};
  check_rotary(params);
  host::record_device(plan.basis, device, path);
  list_own_params(params, host::BasisRecorder(plan.basis));
  kernels::AppendArgs args{};
  plan.append = {{"hip/kv_cache/append.h", "CacheAppend", params.q.dtype, KernelPath::scalar, 0, 0},
                 set_copies(args, params, nullptr),
                 kernels::kAppendThreads,
                 0};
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
  list_own_params(params, host::LaunchChecker(plan.basis, queue.device()));
  AttentionParams attention = attention_params(params);
  host::check_attention_launch(attention, plan.attention, queue.device());
  host::require_workspace(workspace, plan.workspace_bytes);
  if (plan.append.workgroups > 0) {
    host::require_writable("k", params.k);
    host::require_writable("v", params.v);
    require_separate_caches(params);
    kernels::AppendArgs args{};
    set_copies(args, params, workspace);
    args.batch = host::attention_args(attention).batch;
    args.rotary = rotary_args(params);
    // A call that throws must not have written to the cache.
    queue.prepare(plan.attention.forward);
    queue.prepare(plan.attention.merge);
    queue.launch(plan.append, &args);
  }
  const int64_t query_bytes = rotated_query_bytes(params);
  if (query_bytes > 0) attention.q = rotated_queries(params, workspace);
  host::enqueue_attention(attention, plan.attention, static_cast<char*>(workspace) + query_bytes, queue);
}

}  // namespace hipattn
