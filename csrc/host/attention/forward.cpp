// Plans and launches attention's forward pass.
#include "hipattn/attention.h"

#include <algorithm>

#include "hip/attention/forward_tiles.h"
#include "host/attention/checks.h"
#include "host/attention/forward_choice.h"
#include "host/attention/hook.h"
#include "host/attention/inputs.h"
#include "host/attention/kernels.h"
#include "host/attention/launch.h"
#include "host/attention/masks.h"
#include "host/attention/offset_check.h"
#include "host/attention/work_list.h"
#include "host/common/checks.h"
#include "host/common/path_choice.h"

namespace hipattn {
namespace {

using host::AttentionHook;
using host::hook_for;
using host::packed_rows;
using host::tiles_of;
using kernels::ceil_div;
using kernels::Divisor;
using kernels::ForwardTiles;
using TiledParams = host::AsTiled<AttentionParams>;

// How a launch of the forward kernel divides the work, before split-KV.
struct Grid {
  ForwardTiles tiles;
  int64_t row_tiles, value_tiles, workgroups;

  host::OwnedTiles owned() const { return {row_tiles, tiles.rows(), false}; }
};

Grid grid_for(const AttentionParams& params, const Device& device, const KernelId& kernel) {
  const ForwardTiles tiles = tiles_of(device, kernel);
  const int64_t row_tiles = host::tiles_for(params, packed_rows(params), tiles.rows());
  const int64_t value_tiles = std::max<int64_t>(1, ceil_div<int64_t>(params.v.size[3], tiles.values));
  return {tiles, row_tiles, value_tiles, params.q.size[0] * params.k.size[2] * row_tiles * value_tiles};
}

// The workgroups that fill the device. A specialized workgroup that alone reads its keys can use all of its
// compute unit's bandwidth, and fewer splits leave less to merge. But only more workgroups can even out
// sequences of several lengths.
int64_t workgroups_to_fill(const AttentionParams& params, const Device& device, const KernelId& kernel,
                           const Grid& grid) {
  const int64_t compute_units = device.compute_units;
  const bool has_one_length = !params.seqlens_k || params.q.size[0] == 1;
  const bool leaves_few_idle = 8 * (compute_units % grid.workgroups) <= compute_units;
  if (kernel.is_specialized && grid.row_tiles == 1 && has_one_length && leaves_few_idle) return compute_units;
  return compute_units * std::max(2, grid.tiles.occupancy);
}

// The scalar product of many rows is slow enough to repay several rounds of workgroups. This many splits end
// soonest. Costs count the time of one of the `tiles` of keys, on a compute unit that holds `occupancy`
// workgroups.
int splits_for_rounds(int64_t workgroups, int64_t tiles, int64_t compute_units, int64_t occupancy) {
  constexpr int64_t kMostRounds = 3;
  const auto cost = [&](int64_t splits) {
    const int64_t per_cu = ceil_div(workgroups * splits, compute_units);
    const int64_t whole_rounds = per_cu / occupancy, left = per_cu % occupancy;
    // Fewer workgroups hide fewer of each other's waits.
    const double last_round =
        left == 0 ? 0 : static_cast<double>(left + 2) / static_cast<double>(occupancy + 2);
    const double merge = splits > 1 ? 1 : 0;
    const double workgroup = static_cast<double>(tiles) / static_cast<double>(splits) + 1 + merge / 2;
    return (static_cast<double>(whole_rounds) + last_round) * workgroup + merge;
  };
  const auto most =
      std::min<int64_t>({kMostRounds * compute_units * occupancy / workgroups, tiles / 2, kMaxKeySplits});
  int best = 1;
  for (int splits = 2; splits <= most; ++splits) {
    if (cost(splits) < 0.97 * cost(best)) best = splits;  // more workspace needs a clear gain
  }
  return best;
}

// Other splits fill an idle device once, and no more: a second, part-filled round of workgroups costs more
// than it gives.
int choose_kv_splits(const AttentionParams& params, const Device& device, const KernelId& kernel,
                     const Grid& grid) {
  if (grid.workgroups == 0) return 1;
  if (params.key_splits > 0) return params.key_splits;
  // A split's part of the output should be small beside the keys that it reads.
  const bool has_few_rows = packed_rows(params) <= grid.tiles.wave_rows;
  const int fewest_tiles = has_few_rows ? 1 : 2;
  int64_t keys = host::key_capacity(params);
  if (params.window_left >= 0 && params.window_right >= 0) {
    keys = std::min(
        keys, std::min(params.window_left, keys) + std::min(params.window_right, keys) + params.q.size[1]);
  }
  const int64_t room = workgroups_to_fill(params, device, kernel, grid);
  const int64_t tiles = ceil_div<int64_t>(keys, grid.tiles.keys);
  constexpr int kTilesWorthMerging = 4;
  if (tiles < kTilesWorthMerging) return 1;
  // With lengths on the device, a workgroup may have far fewer keys than that.
  if ((params.offsets_q || params.seqlens_k) && 2 * grid.workgroups > room) return 1;
  if (!has_few_rows && !grid.tiles.kind.is_matrix())
    return splits_for_rounds(grid.workgroups, tiles, device.compute_units, room / device.compute_units);
  const int64_t most =
      std::clamp<int64_t>(std::min(room / grid.workgroups, tiles / fewest_tiles), 1, kMaxKeySplits);
  // The fewest that end as soon.
  return static_cast<int>(ceil_div(tiles, ceil_div(tiles, most)));
}

// A deferred tile reads its keys again, which costs more than deferring saves unless L2 still has most.
bool defers_last_tile(const AttentionParams& params, const Device& device, const Grid& grid) {
  const auto* hook = hook_for<AttentionHook>(device);
  const int64_t most_bytes = hook != nullptr ? hook->reusable_kv_bytes() : int64_t{8} << 20;
  return host::has_short_last_tile(params, packed_rows(params), grid.tiles.rows()) &&
         host::product_of({params.q.size[0], host::key_capacity(params), params.k.size[2],
                           params.k.size[3] + params.v.size[3], element_bytes(params.k.dtype)}) <= most_bytes;
}

kernels::ForwardScheduler scheduler_for(const AttentionParams& params, const Device& device, const Grid& grid,
                                        const AttentionPlan& plan) {
  const int64_t heads = grid.workgroups == 0 ? 0 : grid.workgroups / grid.row_tiles * plan.key_splits;
  const bool is_ordered = plan.tile_order.workgroups > 0;
  const bool defers_last = !is_ordered && defers_last_tile(params, device, grid);
  const int64_t leading_tiles = grid.row_tiles - (defers_last ? 1 : 0);
  return kernels::ForwardScheduler::of(
      host::tile_scheduler(params, heads, leading_tiles, device, grid.tiles.occupancy, is_ordered),
      defers_last);
}

int64_t partial_pitch(const AttentionParams& params) {
  constexpr int64_t kFloatsInChunk = kernels::kChunkBytes / sizeof(float);
  return ceil_div(params.v.size[3], kFloatsInChunk) * kFloatsInChunk;
}

int64_t partial_out_bytes(const AttentionParams& params, int64_t rows) {
  return rows * partial_pitch(params) * element_bytes(DType::f32);
}

int64_t partial_bytes(const AttentionParams& params, int64_t rows) {
  return partial_out_bytes(params, rows) + rows * int64_t{sizeof(kernels::RowSums)};
}

void place_partials(const AttentionParams& params, int64_t rows, char* room, kernels::ForwardArgs& args) {
  args.partial_out = reinterpret_cast<float*>(room);
  args.partial_sums = reinterpret_cast<kernels::RowSums*>(room + partial_out_bytes(params, rows));
  args.partial_rows = static_cast<int>(params.lse.numel());
  args.partial_pitch = static_cast<int>(partial_pitch(params));
}

// Unless a work list gives its workgroups, it has a wavefront for each slice of a row.
Launch merge_launch(const AttentionParams& params, const Device& device, std::optional<int64_t> listed = {}) {
  const int64_t slices =
      params.lse.numel() * std::max<int64_t>(1, ceil_div<int64_t>(params.v.size[3], kernels::kMergeColumns));
  host::require_count("the number of row slices to merge", slices);
  return {{"hip/attention/merge.h", "AttentionMerge", params.q.dtype, KernelPath::scalar, 0, listed ? 1 : 0},
          listed.value_or(ceil_div<int64_t>(slices, kernels::kMergeThreads / wave_size(device.family))),
          kernels::kMergeThreads,
          0,
          device.is_specialized};
}

Launch portable_launch(const KernelId& kernel, const ForwardTiles& tiles, int64_t workgroups) {
  return {kernel, workgroups, tiles.threads(), tiles.lds_bytes(kernel.variant)};
}

// Work that follows from the shapes.
void plan_scheduled(const AttentionParams& params, const KernelId& kernel, AttentionPlan& plan) {
  const Device& device = plan.basis.device;
  Grid grid = grid_for(params, device, kernel);
  // Of specialized kernels too, the general variant alone supports kSplitKv.
  if (kernel.is_specialized ? kernel.variant == kernels::kGeneralForward
                            : kernels::splits_keys(kernel.variant))
    plan.key_splits = choose_kv_splits(params, device, kernel, grid);
  plan.unpacks_heads = plan.key_splits == 1 && host::unpacks_heads(params, grid.tiles.rows());
  const TiledParams tiled(params, plan.unpacks_heads);
  if (plan.unpacks_heads) grid = grid_for(*tiled, device, kernel);
  if (grid.workgroups > 0) plan.mask_map = host::mask_map_launch(params, device);
  plan.tile_order = host::tile_order_launch(*tiled, device, grid.owned());
  const int64_t workgroups = scheduler_for(*tiled, device, grid, plan).workgroups();
  plan.forward = kernel.is_specialized
                     ? hook_for<AttentionHook>(kernel)->forward_launch(kernel, workgroups, device)
                     : portable_launch(kernel, grid.tiles, workgroups);

  plan.workspace_bytes =
      host::mask_map_bytes(plan.mask_map, device) + host::tile_order_bytes(plan.tile_order, grid.owned());
  if (plan.key_splits > 1) {
    plan.merge = merge_launch(params, device);
    plan.workspace_bytes += partial_bytes(params, plan.key_splits * params.lse.numel());
  }
  if (plan.forward.workgroups > 0) plan.offset_check = host::offset_check_launch(params);
}

// Work that follows from the lengths on the device.
void plan_listed(const AttentionParams& params, const host::ForwardKernels& chosen, AttentionPlan& plan) {
  const Device& device = plan.basis.device;
  const host::WorkListLayout list(params, device, chosen.forward, chosen.decode ? &*chosen.decode : nullptr);
  const int64_t key_heads = params.k.size[2];
  const auto launch_of = [&](const KernelId& kernel, bool is_decode) {
    const Grid grid = grid_for(params, device, kernel);
    return portable_launch(kernel, grid.tiles, list.pieces(is_decode) * key_heads * grid.value_tiles);
  };
  plan.work_list = host::WorkListLayout::launch();
  plan.forward = launch_of(chosen.forward, false);
  if (chosen.decode) plan.decode = launch_of(*chosen.decode, true);
  plan.key_splits = list.most_splits();
  if (plan.key_splits > 1)
    plan.merge = merge_launch(params, device, (list.pieces(true) + list.pieces(false)) * key_heads);
  plan.workspace_bytes = list.bytes() + partial_bytes(params, list.partial_rows());
}

bool has_interior_tiles(const AttentionInputs& inputs, const KernelId& kernel) {
  if (!host::has_whole_chunks(inputs.k) || !host::has_whole_chunks(inputs.v)) return false;
  const host::Needs needs = host::needs_of(inputs);  // split-KV does not count
  if (kernel.variant == kernels::kScoreModForward) return true;
  if (kernel.is_specialized || kernel.variant < kernels::kPagedForward) return !needs.any();
  if (kernels::is_paged_variant(kernel.variant)) return !needs.has(host::kLogitTransforms);
  return inputs.k.size[3] > 0 && inputs.v.size[3] > 0;
}

void enqueue_scheduled(const AttentionParams& params, const AttentionPlan& plan, kernels::ForwardArgs& args,
                       char* room, Queue& queue) {
  const Device& device = plan.basis.device;
  const TiledParams tiled(params, plan.unpacks_heads);
  const Grid grid = grid_for(*tiled, device, plan.forward.kernel);
  if (plan.unpacks_heads) host::unpack_heads(params, args.inputs);
  host::enqueue_mask_map(params, plan.mask_map, room, args.inputs, queue);
  room += host::mask_map_bytes(plan.mask_map, device);
  if (plan.tile_order.workgroups > 0) {
    args.by_work = host::enqueue_tile_order(*TiledParams(plan.basis.params, plan.unpacks_heads),
                                            plan.tile_order, grid.owned(), args.inputs, room, queue);
    room += host::tile_order_bytes(plan.tile_order, grid.owned());
  }
  args.order = scheduler_for(*tiled, device, grid, plan);
  args.has_interior_tiles = has_interior_tiles(params, plan.forward.kernel);
  args.value_tiles = Divisor::of(static_cast<int>(grid.value_tiles));
  args.kv_splits = Divisor::of(plan.key_splits);
  args.key_heads = Divisor::of(static_cast<int>((*tiled).k.size[2]));
  if (plan.key_splits > 1) place_partials(params, plan.key_splits * params.lse.numel(), room, args);
  if (const auto* hook = hook_for<AttentionHook>(plan.forward.kernel)) {
    hook->enqueue_forward(*tiled, plan.forward, args, queue);
  } else {
    queue.launch(plan.forward, &args);
  }
}

void enqueue_listed(const AttentionParams& params, const AttentionPlan& plan, kernels::ForwardArgs& args,
                    char* room, Queue& queue) {
  const Device& device = plan.basis.device;
  const host::WorkListLayout layout(params, device, plan.forward.kernel,
                                    plan.decode.workgroups > 0 ? &plan.decode.kernel : nullptr);
  const kernels::WorkList list = layout.enqueue(args.inputs, room, queue);
  place_partials(params, layout.partial_rows(), room + layout.bytes(), args);
  args.key_heads = Divisor::of(static_cast<int>(params.k.size[2]));
  for (const Launch* launch : {&plan.forward, &plan.decode}) {
    if (launch->workgroups == 0) continue;
    args.list = layout.part_of(list, launch == &plan.decode);
    args.has_interior_tiles = has_interior_tiles(params, launch->kernel);
    args.value_tiles = Divisor::of(static_cast<int>(grid_for(params, device, launch->kernel).value_tiles));
    queue.launch(*launch, &args);
  }
  args.list = list;
}

}  // namespace

AttentionPlan plan_attention(const AttentionParams& params, const Device& device, KernelPath path) {
  host::check_attention_params(params);
  AttentionPlan plan{.basis = {host::device_for_path(device, path), params}};
  const Device& planned = plan.basis.device;
  plan.path =
      host::choose_path("flash_attn", path, {host::matrix_obstacle(planned, params.q.dtype)}, planned);
  const host::ForwardKernels chosen = host::choose_forward_kernels(params, planned, plan.path);
  if (chosen.is_listed && packed_rows(params) > 0) {
    plan_listed(params, chosen, plan);
  } else {
    plan_scheduled(params, chosen.forward, plan);
  }
  return plan;
}

Explanation explain_attention(const AttentionParams& params, const Device& device, KernelPath path) {
  const AttentionPlan plan = plan_attention(params, device, path);
  Explanation explanation = host::explain_plan(
      path, plan.path, {host::matrix_obstacle(device, params.q.dtype)}, plan.workspace_bytes,
      {plan.mask_map, plan.tile_order, plan.work_list, plan.forward, plan.decode, plan.merge,
       plan.offset_check});
  const ForwardTiles tiles = tiles_of(device, plan.forward.kernel);
  explanation.tiles = {{"query_rows", tiles.rows()},
                       {"keys", tiles.keys},
                       {"depth", tiles.depth},
                       {"value_columns", tiles.values},
                       {"packed_heads", plan.unpacks_heads ? 1 : host::group_size(params)},
                       {"key_splits", plan.key_splits}};
  if (plan.path == KernelPath::matrix && !plan.forward.kernel.is_specialized)
    host::needs_of(params).explain(
        explanation, {host::kPlainForwardSpec, host::kScoreModForwardSpec, host::kGeneralForwardSpec});
  if (plan.path == KernelPath::matrix && host::is_cache(params))
    host::needs_of(params).explain(explanation, {host::kCacheForwardSpec});
  return explanation;
}

void launch_attention(const AttentionParams& params, const AttentionPlan& plan, void* workspace,
                      Queue& queue) {
  host::check_attention_launch(params, plan, queue.device());
  host::require_workspace(workspace, plan.workspace_bytes);
  host::enqueue_attention(params, plan, workspace, queue);
}

void host::check_attention_launch(const AttentionParams& params, const AttentionPlan& plan,
                                  const Device& device) {
  const AttentionParams& planned = plan.basis.params;
  LaunchChecker check(plan.basis.device, device);
  compare_attention_inputs(check, planned, params);
  check.option("key_splits", planned.key_splits, params.key_splits);
  check.output("out", planned.out, params.out);
  check.output("lse", planned.lse, params.lse);
  check.output("out_residual", planned.out_residual, params.out_residual);
  check.output("softmax_state", planned.softmax_state, params.softmax_state);
  if (params.softmax_state) require_dense_state(*params.softmax_state);
  require_contiguous_rows("out", params.out);
  require(!params.out_residual || params.out_residual->stride == params.out.stride || params.out.numel() == 0,
          "out_residual must have the strides of out");
}

void host::enqueue_attention(const AttentionParams& params, const AttentionPlan& plan, void* workspace,
                             Queue& queue) {
  if (plan.forward.workgroups == 0) return;
  kernels::ForwardArgs args{};
  args.inputs = attention_args(params);
  args.out = heads_view(params.out);
  args.lse = heads_first_view(params.lse);
  if (params.out_residual) {
    args.out_residual = params.out_residual->data;
    if (!has_aligned_runs(*params.out_residual, 3)) args.out.access = kernels::Access::along_rows;
  }
  if (params.softmax_state) {
    args.softmax_state = static_cast<kernels::SoftmaxState*>(params.softmax_state->data);
    args.state_batch_stride = params.softmax_state->stride[0] / 2;
  }
  (plan.work_list.workgroups > 0 ? enqueue_listed : enqueue_scheduled)(params, plan, args,
                                                                       static_cast<char*>(workspace), queue);
  if (plan.key_splits > 1) queue.launch(plan.merge, &args);
  if (plan.offset_check.workgroups == 0) return;
  const int heads = args.inputs.heads;
  const auto state = params.softmax_state ? heads_first_view(*params.softmax_state) : kernels::HeadsView{};
  enqueue_offset_check(plan.offset_check, args.inputs.batch,
                       {{args.out, heads, args.inputs.value_size}, {args.lse, heads, 1}, {state, heads, 2}},
                       queue);
}

}  // namespace hipattn
