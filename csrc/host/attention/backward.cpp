// Plans and launches attention's backward pass.
#include "hipattn/attention_backward.h"

#include <algorithm>

#include "hip/attention/backward_pipeline_tiles.h"
#include "host/attention/checks.h"
#include "host/attention/hook.h"
#include "host/attention/inputs.h"
#include "host/attention/kernels.h"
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
using Params = AttentionBackwardParams;

void check_against_plan(const Params& params, const AttentionBackwardPlan& plan, const Device& device) {
  const Params& planned = plan.basis.params;
  host::LaunchChecker check(plan.basis.device, device);
  host::compare_attention_inputs(check, planned, params);
  check.input("out", planned.out, params.out);
  check.input("out_residual", planned.out_residual, params.out_residual);
  check.input("softmax_state", planned.softmax_state, params.softmax_state);
  check.input("grad_out", planned.grad_out, params.grad_out);
  check.input("grad_lse", planned.grad_lse, params.grad_lse);
  check.output("grad_q", planned.grad_q, params.grad_q);
  check.output("grad_k", planned.grad_k, params.grad_k);
  check.output("grad_v", planned.grad_v, params.grad_v);
  check.output("grad_mask", planned.grad_mask, params.grad_mask);
  check.output("grad_sinks", planned.grad_sinks, params.grad_sinks);
}

int64_t query_rows(const Params& params) { return params.softmax_state.numel() / 2; }
int64_t row_terms_bytes(const Params& params) {
  return query_rows(params) * int64_t{sizeof(kernels::RowTerms)};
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
  kernels::TileScheduler order;

  Launch launch(const KernelId& kernel) const { return {kernel, order.workgroups(), threads, lds_bytes}; }
};

// Each slice of the heads' `columns` has its own workgroups.
template <class Tiles>
SideGrid grid_of(const Params& params, const Device& device, const Tiles& tiles, int64_t columns) {
  const int64_t slices = ceil_div<int64_t>(columns, tiles.width);
  return {tiles.threads(), tiles.lds_bytes(), static_cast<int>(slices),
          host::tile_scheduler(params, params.q.size[0] * params.k.size[2] * slices,
                               host::tiles_for(params, owned_rows(params, tiles.side), tiles.rows()), device,
                               tiles.occupancy)};
}

SideGrid side_grid(const Params& params, const Device& device, const KernelId& kernel) {
  const int side = kernel.variant;
  const int64_t columns = std::max(params.q.size[3], side == kernels::kKeySide ? params.v.size[3] : 0);
  if (const auto* hook = hook_for<AttentionHook>(kernel))
    return grid_of(params, device, hook->backward_tiles(kernel), columns);
  const kernels::ProductKind kind{device.family, kernel.path, kernel.dtype};
  if (is_pipeline(kernel))
    return grid_of(params, device, kernels::backward_pipeline_tiles(kind, kernel.size, side), columns);
  return grid_of(params, device, kernels::backward_tiles(kind, kernel.size, side), columns);
}

// One workgroup passes through all slices.
SideGrid deltas_grid(const Params& params, const Device& device, KernelPath path) {
  return grid_of(params, device, kernels::exact_delta_tiles({device.family, path, params.q.dtype}), 1);
}

int size_bucket(const Params& params) { return host::head_size_bucket(params, {32, 64, 128, 256}); }

// Null if the target has none for these heads.
const host::KernelSpec* pipeline_for(kernels::ProductKind kind, int size) {
  if (!kernels::has_backward_pipeline(kind, size)) return nullptr;
  return kernels::pipeline_takes_score_mods(size) ? &host::kWidePipelinedBackward : &host::kPipelinedBackward;
}

KernelId portable_kernel(const Params& params, const Device& device, KernelPath path, int side,
                         Candidate tuned) {
  const kernels::ProductKind kind{device.family, path, params.q.dtype};
  const int size = size_bucket(params);
  const host::KernelSpec* pipeline = pipeline_for(kind, size);
  if (pipeline != nullptr && tuned != Candidate::alternative &&
      host::needs_of(params).are_met_by(*pipeline)) {
    // Up to a head size of 128, the tiled kernel's shorter tiles serve a small problem better.
    const int rows = kernels::backward_pipeline_tiles(kind, size, side).rows();
    if (size > 128 || host::fills_tiles(params, owned_rows(params, side), rows, device.compute_units / 2))
      return pipeline->id(kind.dtype, path, host::head_size_bucket(params, {64, 96, 128, 256}), side);
  }
  const bool is_sliced = kernels::backward_tiles(kind, size, side).width < size;
  return host::kTiledBackward.id(kind.dtype, path, is_sliced ? kernels::kAnyHeadSize : size, side);
}

Launch side_launch(const Params& params, const Device& device, KernelPath path, kernels::BackwardSide side) {
  const host::Tunable tunable = side == kernels::kKeySide ? host::Tunable::dkv : host::Tunable::dq;
  const Candidate tuned = host::tuned_candidate(device, {tunable, size_bucket(params), params.q.dtype});
  const auto* hook = hook_for<AttentionHook>(device);
  if (hook != nullptr && path == KernelPath::matrix && tuned == Candidate::standard) {
    if (const auto kernel = hook->backward_kernel(params, device, owned_rows(params, side), side))
      return hook->backward_launch(*kernel, side_grid(params, device, *kernel).order.workgroups(), device);
  }
  const KernelId kernel = portable_kernel(params, device, path, side, tuned);
  return side_grid(params, device, kernel).launch(kernel);
}

// The exact pass costs two products. Where every bias has the inputs' precision, the reference rounds its
// weights too. Beside a finer mask or slopes, the forward has done enough for dK (rounded_weights.h). It has
// no such code for sinks alone, whose calls take the fastest kernels.
bool sides_need_exact_deltas(const Params& params) {
  return host::is_finer_than_q(params, params.sinks) && !host::has_fine_bias(params);
}

bool needs_exact_deltas(const Params& params) {
  if (sides_need_exact_deltas(params)) return true;
  return (params.grad_mask || params.grad_sinks) &&
         (host::has_fine_bias(params) || host::is_finer_than_q(params, params.grad_mask) ||
          host::is_finer_than_q(params, params.grad_sinks));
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

void launch_side(const Params& params, const Launch& launch, const Device& device, kernels::BackwardArgs args,
                 const TensorView<4>& grad_out, Queue& queue) {
  if (launch.workgroups == 0) return;
  const bool owns_keys = launch.kernel.variant == kernels::kKeySide;
  using Pair = host::TensorPair;
  const Pair of_queries{&params.q, &grad_out};
  const Pair of_keys{&params.k, &params.v};
  const Pair& owned = owns_keys ? of_keys : of_queries;
  const Pair& streamed = owns_keys ? of_queries : of_keys;
  const SideGrid grid = side_grid(params, device, launch.kernel);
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
  args.changes_scores = host::needs_of(params).any();
  args.has_interior_tiles = args.has_whole_chunks && !args.changes_scores;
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

void launch_mask(const TensorView<4>& grad, const Launch& launch, kernels::BackwardArgs args, Queue& queue) {
  args.grad_mask = host::heads_first_view(grad);
  args.heads_in_group = args.inputs.group;
  args.inputs.group = Divisor::of(1);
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
  if (params.grad_q) plan.queries = side_launch(params, planned, plan.path, kernels::kQuerySide);
  if (params.grad_k) plan.keys = side_launch(params, planned, plan.path, kernels::kKeySide);
  plan.queries.starts_early = plan.queries.kernel.is_specialized && plan.keys.kernel.is_specialized;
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
  plan.workspace_bytes = row_terms_bytes(params);
  if (scales) plan.workspace_bytes += host::padded_bytes(params.grad_out);
  return plan;
}

Explanation explain_attention_backward(const Params& params, const Device& device, KernelPath path) {
  const AttentionBackwardPlan plan = plan_attention_backward(params, device, path);
  const bool deltas_first = sides_need_exact_deltas(params);
  Explanation explanation = host::explain_plan(
      path, plan.path, {host::matrix_obstacle(device, params.q.dtype)}, plan.workspace_bytes,
      {plan.row_terms, deltas_first ? plan.deltas : Launch{}, plan.keys, plan.queries,
       deltas_first ? Launch{} : plan.deltas, plan.mask, plan.sinks, plan.offset_check});
  if (const auto* pipeline = pipeline_for({device.family, plan.path, params.q.dtype}, size_bucket(params)))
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
  const kernels::BackwardArgs args = shared_args(params, grad_out, workspace);
  queue.launch(plan.row_terms, &args);
  const Device& device = plan.basis.device;
  // Otherwise it follows both sides, so that their bits don't depend on which other gradients are wanted.
  const bool deltas_first = sides_need_exact_deltas(params);
  if (deltas_first) launch_deltas(params, plan.deltas, device, args, queue);
  launch_side(params, plan.keys, device, args, grad_out, queue);
  launch_side(params, plan.queries, device, args, grad_out, queue);
  if (!deltas_first) launch_deltas(params, plan.deltas, device, args, queue);
  if (params.grad_mask) launch_mask(*params.grad_mask, plan.mask, args, queue);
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
