// Plans and launches attention's backward pass.
#include "hipattn/attention_backward.h"

#include <algorithm>

#include "hip/attention/backward_pipeline_tiles.h"
#include "hip/attention/row_terms_args.h"
#include "host/attention/checks.h"
#include "host/attention/hook.h"
#include "host/attention/inputs.h"
#include "host/attention/kernels.h"
#include "host/attention/masks.h"
#include "host/attention/offset_check.h"
#include "host/common/path_choice.h"
#include "host/common/tuning.h"

namespace hipattn {
namespace {

using host::AttentionHook;
using host::Candidate;
using host::hook_for;
using kernels::BackwardTiles;
using kernels::ceil_div;
using kernels::Divisor;
using kernels::side_of;
using Params = AttentionBackwardParams;
using TiledParams = host::AsTiled<Params>;

void check_against_plan(const Params& params, const AttentionBackwardPlan& plan, const Device& device) {
  const Params& planned = plan.basis.params;
  host::LaunchChecker check(plan.basis.device, device);
  host::compare_attention_inputs(check, planned, params);
  check.input("out", planned.out, params.out);
  check.input("out_residual", planned.out_residual, params.out_residual);
  check.input("softmax_state", planned.softmax_state, params.softmax_state);
  check.input("lse", planned.lse, params.lse);
  check.input("grad_out", planned.grad_out, params.grad_out);
  check.input("grad_lse", planned.grad_lse, params.grad_lse);
  check.output("grad_q", planned.grad_q, params.grad_q);
  check.output("grad_k", planned.grad_k, params.grad_k);
  check.output("grad_v", planned.grad_v, params.grad_v);
  check.output("grad_mask", planned.grad_mask, params.grad_mask);
  check.output("grad_sinks", planned.grad_sinks, params.grad_sinks);
  check.output("delta", planned.delta, params.delta);
}

int64_t query_rows(const Params& params) {
  return params.lse ? params.lse->numel() : params.softmax_state.numel() / 2;
}
int64_t row_terms_bytes(const Params& params) {
  return query_rows(params) * int64_t{sizeof(kernels::RowTerms)};
}

// The workspace starts with the row terms and any scaled dO.
int64_t row_bytes(const Params& params, const AttentionBackwardPlan& plan) {
  return row_terms_bytes(params) +
         (plan.row_terms.kernel.variant == 1 ? host::padded_bytes(params.grad_out) : 0);
}

bool is_pipeline(const KernelId& kernel) {
  return std::string_view(kernel.body) == host::kPipelinedBackward.body;
}

// Of one key head.
int64_t owned_rows(const Params& params, int side) {
  if (side == kernels::kKeySide) return params.k.size[1];
  return query_rows(params) == 0 ? 0 : params.q.size[1] * host::group_size(params);
}

struct SideGrid {
  int threads, lds_bytes;
  int slices;
  host::OwnedTiles owned;
  kernels::TileScheduler order;

  Launch launch(const KernelId& kernel) const { return {kernel, order.workgroups(), threads, lds_bytes}; }
};

// Each slice of the heads' `columns` has its own workgroups.
template <class Tiles>
SideGrid grid_of(const Params& params, const Device& device, const Tiles& tiles, int64_t columns,
                 bool is_ordered) {
  const int64_t slices = ceil_div<int64_t>(columns, tiles.width);
  const int64_t count = host::tiles_for(params, owned_rows(params, tiles.side), tiles.rows());
  return {tiles.threads(),
          tiles.lds_bytes(),
          static_cast<int>(slices),
          {count, tiles.rows(), tiles.side == kernels::kKeySide},
          host::tile_scheduler(params, params.q.size[0] * params.k.size[2] * slices, count, device,
                               tiles.occupancy, is_ordered)};
}

SideGrid side_grid(const Params& params, const Device& device, const KernelId& kernel,
                   bool is_ordered = false) {
  const int side = side_of(kernel.variant);
  const int64_t columns = std::max(params.q.size[3], side == kernels::kKeySide ? params.v.size[3] : 0);
  if (const auto* hook = hook_for<AttentionHook>(kernel))
    return grid_of(params, device, hook->backward_tiles(kernel), columns, is_ordered);
  const kernels::ProductKind kind{device.family, kernel.path, kernel.dtype};
  if (is_pipeline(kernel))
    return grid_of(params, device, kernels::backward_pipeline_tiles(kind, kernel.size, kernel.variant),
                   columns, is_ordered);
  return grid_of(params, device, kernels::backward_tiles(kind, kernel.size, side), columns, is_ordered);
}

// One workgroup passes through all slices.
SideGrid deltas_grid(const Params& params, const Device& device, KernelPath path) {
  return grid_of(params, device, kernels::exact_delta_tiles({device.family, path, params.q.dtype}), 1, false);
}

int size_bucket(const Params& params) { return host::head_size_bucket(params, {32, 64, 128, 256}); }

// Null if the target has none for these heads.
const host::KernelSpec* pipeline_for(const Params& params, kernels::ProductKind kind, int side) {
  const int size = size_bucket(params);
  if (!kernels::has_backward_pipeline(kind, size)) return nullptr;
  if (kernels::edge_tiles_take_score_mods(kind.family, size, side)) return &host::kWidePipelinedBackward;
  return size <= 128 && host::needs_of(params).any() ? &host::kScoreModBackward : &host::kPipelinedBackward;
}

KernelId portable_kernel(const Params& params, const Device& device, KernelPath path, int side,
                         Candidate tuned) {
  const kernels::ProductKind kind{device.family, path, params.q.dtype};
  const int size = size_bucket(params);
  const host::KernelSpec* pipeline = pipeline_for(params, kind, side);
  if (pipeline != nullptr && tuned != Candidate::alternative &&
      host::needs_of(params).are_met_by(*pipeline)) {
    const bool has_mods = pipeline == &host::kScoreModBackward;
    const int variant = has_mods ? side + kernels::kWithScoreMods : side;
    // Up to a head size of 128, the tiled kernel's shorter tiles serve a small problem better.
    const int rows = kernels::backward_pipeline_tiles(kind, size, variant).rows();
    if (size > 128 || host::fills_tiles(params, owned_rows(params, side), rows, device.compute_units / 2))
      return pipeline->id(kind.dtype, path,
                          has_mods ? size : host::head_size_bucket(params, {64, 96, 128, 256}), variant);
  }
  const bool is_sliced = kernels::backward_tiles(kind, size, side).width < size;
  return host::kTiledBackward.id(kind.dtype, path, is_sliced ? kernels::kAnyHeadSize : size, side);
}

KernelId side_kernel(const Params& params, const Device& device, KernelPath path,
                     kernels::BackwardSide side) {
  const host::Tunable tunable = side == kernels::kKeySide ? host::Tunable::dkv : host::Tunable::dq;
  const Candidate tuned = host::tuned_candidate(device, {tunable, size_bucket(params), params.q.dtype});
  const auto* hook = hook_for<AttentionHook>(device);
  if (hook != nullptr && path == KernelPath::matrix && tuned == Candidate::standard) {
    if (const auto kernel = hook->backward_kernel(params, device, owned_rows(params, side), side))
      return *kernel;
  }
  return portable_kernel(params, device, path, side, tuned);
}

// Gives the bytes of the order of the side's tiles.
int64_t plan_side(const Params& params, kernels::BackwardSide side, AttentionBackwardPlan& plan) {
  const Device& device = plan.basis.device;
  const bool owns_keys = side == kernels::kKeySide;
  const KernelId kernel = side_kernel(params, device, plan.path, side);
  SideGrid grid = side_grid(params, device, kernel);
  Launch& order = owns_keys ? plan.key_order : plan.query_order;
  if (params.mask || params.block_mask) {
    const bool unpacks_heads = !owns_keys && host::unpacks_heads(params, grid.owned.rows);
    plan.unpacks_heads |= unpacks_heads;
    const TiledParams tiled(params, unpacks_heads);
    order = host::tile_order_launch(*tiled, device, side_grid(*tiled, device, kernel).owned);
    grid = side_grid(*tiled, device, kernel, order.workgroups > 0);
  }
  const auto* hook = hook_for<AttentionHook>(kernel);
  (owns_keys ? plan.keys : plan.queries) =
      hook != nullptr ? hook->backward_launch(kernel, grid.order.workgroups(), device) : grid.launch(kernel);
  return host::tile_order_bytes(order, grid.owned);
}

// The exact pass costs two products. Where every bias has the inputs' precision, the reference rounds its
// weights too. Beside a finer mask or slopes, the forward has done enough for dK (rounded_weights.h). It has
// no such code for sinks alone, whose calls take the fastest kernels.
bool sides_need_exact_deltas(const Params& params) {
  return host::is_finer_than_q(params, params.sinks) && !host::has_fine_bias(params);
}

bool needs_exact_deltas(const Params& params) {
  if (sides_need_exact_deltas(params)) return true;
  // Along a whole row, a mask's gradient is that of lse, unless a sink takes a share.
  const bool mask_reads_deltas = params.grad_mask && (params.grad_mask->size[3] > 1 || params.sinks);
  return (mask_reads_deltas || params.grad_sinks) && host::has_fine_bias(params);
}

Launch mask_launch(const TensorView<4>& grad, kernels::ProductKind kind) {
  const BackwardTiles tiles = kernels::mask_gradient_tiles(kind);
  const auto& [batches, heads, queries, keys] = grad.size;
  const int64_t workgroups =
      batches * heads * ceil_div<int64_t>(queries, tiles.rows()) * ceil_div<int64_t>(keys, tiles.streamed);
  host::require_count("the number of workgroups", workgroups);
  return {{"hip/attention/mask_gradient.h", "AttentionMaskGradient", kind.dtype, kind.path},
          workgroups,
          tiles.threads(),
          kernels::mask_gradient_lds(tiles)};
}

kernels::BackwardArgs shared_args(const Params& params, const TensorView<4>& operand_grad_out,
                                  void* workspace) {
  kernels::BackwardArgs args{};
  args.inputs = host::attention_args(params);
  args.out = host::heads_view(params.out);
  if (params.out_residual) args.out_residual = host::heads_view(*params.out_residual);
  args.grad_out = host::heads_view(params.grad_out);
  if (params.grad_lse) args.grad_lse = host::heads_first_view(*params.grad_lse);
  host::require_dense_state(params.softmax_state);
  args.softmax_state = static_cast<const kernels::SoftmaxState*>(params.softmax_state.data);
  args.state_batch_stride = params.softmax_state.stride[0] / 2;
  args.rows = static_cast<int>(query_rows(params));
  args.log2_unit = args.inputs.logit_unit() * kernels::kLog2OfE;
  args.row_terms = static_cast<kernels::RowTerms*>(workspace);
  args.operand_grad_out = host::heads_view(operand_grad_out);
  const auto gradient_view = [](const char* name, const std::optional<TensorView<4>>& grad) {
    if (!grad) return kernels::HeadsView{};
    host::require_contiguous_rows(name, *grad);
    return host::heads_view(*grad);
  };
  args.grad_q = gradient_view("grad_q", params.grad_q);
  args.grad_k = gradient_view("grad_k", params.grad_k);
  args.grad_v = gradient_view("grad_v", params.grad_v);
  if (params.grad_sinks) args.grad_sinks = host::heads_first_view(*params.grad_sinks);
  return args;
}

void launch_row_terms(const Params& params, const Launch& launch, const kernels::BackwardArgs& shared,
                      Queue& queue) {
  kernels::RowTermsArgs args{shared, {}, {}};
  if (params.lse) args.lse = host::heads_first_view(*params.lse);
  if (params.delta) args.delta = host::heads_first_view(*params.delta);
  queue.launch(launch, &args);
}

void launch_side(const Params& given, const AttentionBackwardPlan& plan, kernels::BackwardSide side,
                 kernels::BackwardArgs args, const TensorView<4>& grad_out, char* order_room, Queue& queue) {
  const bool owns_keys = side == kernels::kKeySide;
  const Launch& launch = owns_keys ? plan.keys : plan.queries;
  if (launch.workgroups == 0) return;
  const bool unpacks_heads = !owns_keys && plan.unpacks_heads;
  const TiledParams tiled(given, unpacks_heads);
  const Params& params = *tiled;
  if (unpacks_heads) host::unpack_heads(given, args.inputs);
  if (owns_keys) host::set_mask_access(given, args.inputs, /*packs_heads=*/false);
  using Pair = host::TensorPair;
  const Pair of_queries{&params.q, &grad_out};
  const Pair of_keys{&params.k, &params.v};
  const Pair& owned = owns_keys ? of_keys : of_queries;
  const Pair& streamed = owns_keys ? of_queries : of_keys;
  const Launch& order = owns_keys ? plan.key_order : plan.query_order;
  const SideGrid grid = side_grid(params, plan.basis.device, launch.kernel, order.workgroups > 0);
  if (order.workgroups > 0) {
    args.by_work = host::enqueue_tile_order(*TiledParams(plan.basis.params, unpacks_heads), order, grid.owned,
                                            args.inputs, order_room, queue);
  }
  args.order = grid.order;
  args.slices = Divisor::of(grid.slices);
  args.key_heads = Divisor::of(static_cast<int>(params.k.size[2]));
  args.has_whole_chunks = std::all_of(streamed.begin(), streamed.end(), [&](const TensorView<4>* view) {
    // The end of a buffer hides the rows past a sequence's last only if rows don't overlap.
    return host::has_whole_chunks(*view) && (!is_pipeline(launch.kernel) || view->stride[1] >= view->size[3]);
  });
  // Heads in slices load their owned tiles in the main loop too.
  if (!is_pipeline(launch.kernel) && launch.kernel.size == kernels::kAnyHeadSize)
    args.has_whole_chunks &= host::has_whole_chunks(*owned[0]) && host::has_whole_chunks(*owned[1]);
  const bool finds_plain_tiles = kernels::has_score_mods(launch.kernel.variant);
  args.has_interior_tiles = args.has_whole_chunks && (finds_plain_tiles || !host::needs_of(params).any());
  if (const auto* hook = hook_for<AttentionHook>(launch.kernel))
    return hook->enqueue_backward(launch, args, owned, streamed, queue);
  queue.launch(launch, &args);
}

void launch_deltas(const Params& params, const Launch& launch, const Device& device,
                   kernels::BackwardArgs args, Queue& queue) {
  if (launch.workgroups == 0) return;
  args.order = deltas_grid(params, device, launch.kernel.path).order;
  args.key_heads = Divisor::of(static_cast<int>(params.k.size[2]));
  queue.launch(launch, &args);
}

void launch_mask(const Params& params, const TensorView<4>& grad, const Launch& launch,
                 kernels::BackwardArgs args, Queue& queue) {
  args.grad_mask = host::heads_first_view(grad);
  host::unpack_heads(params, args.inputs);
  args.mask_batches = static_cast<int>(grad.size[0]);
  args.mask_heads = static_cast<int>(grad.size[1]);
  args.mask_queries = static_cast<int>(grad.size[2]);
  args.mask_keys = static_cast<int>(grad.size[3]);
  queue.launch(launch, &args);
}

}  // namespace

AttentionBackwardPlan plan_attention_backward(const Params& params, const Device& device, KernelPath path) {
  host::check_attention_params(params);
  const DType dtype = params.q.dtype;
  AttentionBackwardPlan plan{.basis = {host::device_for_path(device, path), params}};
  const Device& planned = plan.basis.device;
  plan.path =
      host::choose_path("flash_attn's backward", path, {host::matrix_obstacle(planned, dtype)}, planned);
  const kernels::ProductKind kind{planned.family, plan.path, dtype};
  const bool scales = kernels::scales_grad_out(kind);

  plan.row_terms = {
      {"hip/attention/row_terms.h", "AttentionRowTerms", dtype, KernelPath::scalar, 0, scales ? 1 : 0},
      ceil_div<int64_t>(query_rows(params), kernels::kRowTermThreads / kernels::kLanesInRowTerm),
      kernels::kRowTermThreads};
  if (query_rows(params) > 0) plan.mask_map = host::mask_map_launch(params, planned);
  // The sides' orders take turns in one place.
  const int64_t order_bytes = std::max(params.grad_q ? plan_side(params, kernels::kQuerySide, plan) : 0,
                                       params.grad_k ? plan_side(params, kernels::kKeySide, plan) : 0);
  plan.queries.starts_early = plan.queries.kernel.is_specialized && plan.keys.kernel.is_specialized &&
                              plan.query_order.workgroups == 0;
  if (needs_exact_deltas(params)) {
    plan.deltas = deltas_grid(params, planned, plan.path)
                      .launch({"hip/attention/exact_deltas.h", "AttentionExactDeltas", dtype, plan.path});
  }
  if (params.grad_mask) plan.mask = mask_launch(*params.grad_mask, kind);
  if (params.grad_sinks) {
    plan.sinks = {{"hip/attention/sink_gradient.h", "AttentionSinkGradient"},
                  params.q.size[2],
                  kernels::kSinkThreads,
                  kernels::kSinkThreads / wave_size(planned.family) * element_bytes(DType::f32)};
  }
  plan.offset_check = host::offset_check_launch(params);
  plan.workspace_bytes = row_bytes(params, plan) + host::mask_map_bytes(plan.mask_map, planned) + order_bytes;
  return plan;
}

Explanation explain_attention_backward(const Params& params, const Device& device, KernelPath path) {
  const AttentionBackwardPlan plan = plan_attention_backward(params, device, path);
  const bool deltas_first = sides_need_exact_deltas(params);
  Explanation explanation = host::explain_plan(
      path, plan.path, {host::matrix_obstacle(device, params.q.dtype)}, plan.workspace_bytes,
      {plan.row_terms, plan.mask_map, deltas_first ? plan.deltas : Launch{}, plan.key_order, plan.keys,
       plan.query_order, plan.queries, deltas_first ? Launch{} : plan.deltas, plan.mask, plan.sinks,
       plan.offset_check});
  if (const auto* pipeline =
          pipeline_for(params, {device.family, plan.path, params.q.dtype}, kernels::kQuerySide))
    host::needs_of(params).explain(explanation, {*pipeline});
  return explanation;
}

void launch_attention_backward(const Params& params, const AttentionBackwardPlan& plan, void* workspace,
                               Queue& queue) {
  check_against_plan(params, plan, queue.device());
  host::require_workspace(workspace, plan.workspace_bytes);
  const TensorView<4> grad_out =
      plan.row_terms.kernel.variant == 1
          ? host::padded_like(params.grad_out, static_cast<char*>(workspace) + row_terms_bytes(params))
          : params.grad_out;
  kernels::BackwardArgs args = shared_args(params, grad_out, workspace);
  launch_row_terms(params, plan.row_terms, args, queue);
  const Device& device = plan.basis.device;
  char* room = static_cast<char*>(workspace) + row_bytes(params, plan);
  host::enqueue_mask_map(params, plan.mask_map, room, args.inputs, queue);
  room += host::mask_map_bytes(plan.mask_map, device);
  // Otherwise it follows both sides, so that their bits don't depend on which other gradients are wanted.
  const bool deltas_first = sides_need_exact_deltas(params);
  if (deltas_first) launch_deltas(params, plan.deltas, device, args, queue);
  for (const auto side : {kernels::kKeySide, kernels::kQuerySide})
    launch_side(params, plan, side, args, grad_out, room, queue);
  if (!deltas_first) launch_deltas(params, plan.deltas, device, args, queue);
  if (params.grad_mask) launch_mask(params, *params.grad_mask, plan.mask, args, queue);
  queue.launch(plan.sinks, &args);
  if (plan.offset_check.workgroups == 0) return;
  const int key_heads = static_cast<int>(params.k.size[2]);
  host::enqueue_offset_check(plan.offset_check, args.inputs.batch,
                             {{args.grad_q, args.inputs.heads, args.inputs.head_size},
                              {args.grad_k, key_heads, args.inputs.head_size, /*has_key_rows=*/true},
                              {args.grad_v, key_heads, args.inputs.value_size, /*has_key_rows=*/true}},
                             queue);
}

}  // namespace hipattn
