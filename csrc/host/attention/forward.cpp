// Plans and launches attention's forward pass.
#include "hipattn/attention.h"

#include <algorithm>

#include "hip/attention/forward_tiles.h"
#include "host/attention/checks.h"
#include "host/attention/hook.h"
#include "host/attention/inputs.h"
#include "host/attention/kernels.h"
#include "host/attention/launch.h"
#include "host/attention/masks.h"
#include "host/attention/offset_check.h"
#include "host/common/checks.h"
#include "host/common/path_choice.h"
#include "host/common/tuning.h"

namespace hipattn {
namespace {

using host::AttentionHook;
using host::Candidate;
using host::hook_for;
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

ForwardTiles tiles_of(const Device& device, const KernelId& kernel) {
  if (const auto* hook = hook_for<AttentionHook>(kernel)) return hook->forward_tiles(kernel);
  return kernels::forward_tiles({device.family, kernel.path, kernel.dtype}, kernel.size, kernel.variant);
}

int64_t packed_rows(const AttentionParams& params) {
  return params.lse.numel() == 0 ? 0 : params.q.size[1] * host::group_size(params);
}

Grid grid_for(const AttentionParams& params, const Device& device, const KernelId& kernel) {
  const ForwardTiles tiles = tiles_of(device, kernel);
  const int64_t row_tiles = host::tiles_for(params, packed_rows(params), tiles.rows());
  const int64_t value_tiles = std::max<int64_t>(1, ceil_div<int64_t>(params.v.size[3], tiles.values));
  return {tiles, row_tiles, value_tiles, params.q.size[0] * params.k.size[2] * row_tiles * value_tiles};
}

// Compares tiles of one main loop by the rows, padding included, that the busiest compute unit takes. The
// factors were measured on an H100.
double relative_time(const AttentionParams& params, const Device& device, const ForwardTiles& tiles) {
  constexpr int64_t kChunkLength = kernels::kChunkBytes / 2;
  const bool is_unaligned = params.k.size[3] % kChunkLength != 0 || params.v.size[3] % kChunkLength != 0;
  const int64_t workgroups = host::workgroup_count(params, packed_rows(params), tiles.rows());
  return static_cast<double>(ceil_div<int64_t>(workgroups, device.compute_units) * tiles.rows()) *
         (is_unaligned && !tiles.prefetches_unaligned ? 1.75 : 1);
}

// The alternative tiles are about a tenth slower on a long call, but may pad less or load unaligned rows
// sooner.
bool suits_alternative(const AttentionParams& params, const Device& device, const ForwardTiles& plain,
                       const ForwardTiles& alternative) {
  return plain.loop == alternative.loop &&
         1.1 * relative_time(params, device, alternative) < relative_time(params, device, plain);
}

KernelId choose_kernel(const AttentionParams& params, const Device& device, KernelPath path) {
  const DType dtype = params.q.dtype;
  const bool has_all_kernels = path == KernelPath::matrix && dtype != DType::f32;
  const int size = has_all_kernels ? host::head_size_bucket(params, {32, 64, 96, 128, 192, 256})
                                   : host::head_size_bucket(params, {32, 64, 128});
  const KernelId general = host::kGeneralForwardSpec.id(dtype, path, size, kernels::kGeneralForward);
  const auto* hook = has_all_kernels ? hook_for<AttentionHook>(device) : nullptr;
  const std::optional<KernelId> specialized =
      hook != nullptr ? hook->forward_kernel(params, device, packed_rows(params)) : std::nullopt;
  if (!has_all_kernels || size == kernels::kAnyHeadSize) return specialized.value_or(general);

  // The taller tiles pay when they keep the device busy. Only such calls were timed by `tune`.
  const auto keeps_busy = [&](const KernelId& kernel) {
    return host::fills_tiles(params, packed_rows(params), tiles_of(device, kernel).rows(),
                             device.compute_units);
  };
  const host::Needs needs = host::needs_of(params);
  if (!needs.are_met_by(host::kPlainForwardSpec)) {
    if (specialized || size <= 32 || size > 128 || !needs.are_met_by(host::kScoreModForwardSpec))
      return specialized.value_or(general);
    const KernelId tall =
        host::kScoreModForwardSpec.id(dtype, path, size <= 64 ? 64 : 128, kernels::kScoreModForward);
    return keeps_busy(tall) ? tall : general;
  }
  const KernelId plain = host::kPlainForwardSpec.id(dtype, path, size, kernels::kPlainForward);
  const KernelId alternative = host::kPlainForwardSpec.id(dtype, path, size, kernels::kAlternativeForward);
  const bool is_large = keeps_busy(plain);
  const bool has_alternative = (size == 64 || size == 128) && keeps_busy(alternative);
  const Candidate tuned =
      is_large ? host::tuned_candidate(device, {host::Tunable::forward, size, dtype}) : Candidate::standard;
  if (tuned == Candidate::short_tiles) return general;
  if (tuned == Candidate::alternative && has_alternative) return alternative;
  if (specialized && tuned != Candidate::portable) return *specialized;
  if (has_alternative &&
      suits_alternative(params, device, tiles_of(device, plain), tiles_of(device, alternative)))
    return alternative;
  return is_large ? plain : general;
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

int64_t partial_out_bytes(const AttentionParams& params, int splits) {
  return splits * params.lse.numel() * partial_pitch(params) * element_bytes(DType::f32);
}

Launch merge_launch(const AttentionParams& params, const Device& device) {
  const int64_t waves =
      params.lse.numel() * std::max<int64_t>(1, ceil_div<int64_t>(params.v.size[3], kernels::kMergeColumns));
  host::require_count("the number of row slices to merge", waves);
  return {{"hip/attention/merge.h", "AttentionMerge", params.q.dtype},
          ceil_div<int64_t>(waves, kernels::kMergeThreads / wave_size(device.family)),
          kernels::kMergeThreads,
          0,
          device.is_specialized};
}

}  // namespace

AttentionPlan plan_attention(const AttentionParams& params, const Device& device, KernelPath path) {
  host::check_attention_params(params);
  AttentionPlan plan{.basis = {host::device_for_path(device, path), params}};
  const Device& planned = plan.basis.device;
  plan.path =
      host::choose_path("flash_attn", path, {host::matrix_obstacle(planned, params.q.dtype)}, planned);

  const KernelId kernel = choose_kernel(params, planned, plan.path);
  Grid grid = grid_for(params, planned, kernel);
  // Of portable and specialized kernels alike, this variant alone supports kSplitKv.
  if (kernel.variant == kernels::kGeneralForward)
    plan.key_splits = choose_kv_splits(params, planned, kernel, grid);
  plan.unpacks_heads = plan.key_splits == 1 && host::unpacks_heads(params, grid.tiles.rows());
  const TiledParams tiled(params, plan.unpacks_heads);
  if (plan.unpacks_heads) grid = grid_for(*tiled, planned, kernel);
  if (grid.workgroups > 0) plan.mask_map = host::mask_map_launch(params, planned);
  plan.tile_order = host::tile_order_launch(*tiled, planned, grid.owned());
  const int64_t workgroups = scheduler_for(*tiled, planned, grid, plan).workgroups();
  plan.forward = kernel.is_specialized
                     ? hook_for<AttentionHook>(kernel)->forward_launch(kernel, workgroups, planned)
                     : Launch{kernel, workgroups, grid.tiles.threads(), grid.tiles.lds_bytes(kernel.variant)};

  plan.workspace_bytes =
      host::mask_map_bytes(plan.mask_map, planned) + host::tile_order_bytes(plan.tile_order, grid.owned());
  if (plan.key_splits > 1) {
    plan.merge = merge_launch(params, planned);
    plan.workspace_bytes += partial_out_bytes(params, plan.key_splits) +
                            plan.key_splits * params.lse.numel() * int64_t{sizeof(kernels::RowSums)};
  }
  if (plan.forward.workgroups > 0) plan.offset_check = host::offset_check_launch(params);
  return plan;
}

Explanation explain_attention(const AttentionParams& params, const Device& device, KernelPath path) {
  const AttentionPlan plan = plan_attention(params, device, path);
  Explanation explanation = host::explain_plan(
      path, plan.path, {host::matrix_obstacle(device, params.q.dtype)}, plan.workspace_bytes,
      {plan.mask_map, plan.tile_order, plan.forward, plan.merge, plan.offset_check});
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
  const Device& device = plan.basis.device;
  const TiledParams tiled(params, plan.unpacks_heads);
  const Grid grid = grid_for(*tiled, device, plan.forward.kernel);

  kernels::ForwardArgs args{};
  args.inputs = attention_args(params);
  if (plan.unpacks_heads) unpack_heads(params, args.inputs);
  auto* room = static_cast<char*>(workspace);
  enqueue_mask_map(params, plan.mask_map, room, args.inputs, queue);
  room += mask_map_bytes(plan.mask_map, device);
  if (plan.tile_order.workgroups > 0) {
    args.by_work = enqueue_tile_order(*TiledParams(plan.basis.params, plan.unpacks_heads), plan.tile_order,
                                      grid.owned(), args.inputs, room, queue);
    room += tile_order_bytes(plan.tile_order, grid.owned());
  }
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
  args.order = scheduler_for(*tiled, device, grid, plan);
  const AttentionInputs& inputs = params;  // split-KV does not count
  args.has_interior_tiles =
      (plan.forward.kernel.variant == kernels::kScoreModForward || !needs_of(inputs).any()) &&
      has_whole_chunks(params.k) && has_whole_chunks(params.v);
  args.value_tiles = Divisor::of(static_cast<int>(grid.value_tiles));
  args.kv_splits = Divisor::of(plan.key_splits);
  args.key_heads = Divisor::of(static_cast<int>((*tiled).k.size[2]));
  if (plan.key_splits > 1) {
    args.partial_out = reinterpret_cast<float*>(room);
    args.partial_sums =
        reinterpret_cast<kernels::RowSums*>(room + partial_out_bytes(params, plan.key_splits));
    args.partial_rows = static_cast<int>(params.lse.numel());
    args.partial_pitch = static_cast<int>(partial_pitch(params));
  }
  if (const auto* hook = hook_for<AttentionHook>(plan.forward.kernel)) {
    hook->enqueue_forward(*tiled, plan.forward, args, queue);
  } else {
    queue.launch(plan.forward, &args);
  }
  if (plan.key_splits > 1) queue.launch(plan.merge, &args);
  if (plan.offset_check.workgroups == 0) return;
  const int heads = args.inputs.heads;
  const auto state = params.softmax_state ? heads_first_view(*params.softmax_state) : kernels::HeadsView{};
  enqueue_offset_check(plan.offset_check, args.inputs.batch,
                       {{args.out, heads, args.inputs.value_size}, {args.lse, heads, 1}, {state, heads, 2}},
                       queue);
}

}  // namespace hipattn
