// Plans and launches sparse attention's forward pass.
#include <algorithm>

#include "host/attention/inputs.h"
#include "host/sparse/checks.h"
#include "host/sparse/inputs.h"

namespace hipattn {
namespace {

using kernels::ceil_div;
using kernels::SparseTiles;

void check_params(const SparseAttentionParams& params) {
  const auto& [batch, tokens, heads, head_size] = params.q.size;
  host::check_sparse_inputs(host::CppApi(), params, params.out.size[3]);
  host::require_tensor("out", params.out, params.q.dtype, {batch, tokens, heads, params.out.size[3]});
  host::require_tensor("lse", params.lse, DType::f32, {batch, heads, tokens});
  if (params.max_logits) host::require_tensor("max_logits", *params.max_logits, DType::f32, params.lse.size);
  host::check_saved_results(params.out, params.out_residual, params.softmax_state);
}

void check_launch(const SparseAttentionParams& params, const SparseAttentionPlan& plan,
                  const Device& device) {
  const SparseAttentionParams& planned = plan.basis.params;
  host::LaunchChecker check(plan.basis.device, device);
  host::compare_sparse_inputs(check, planned, params);
  check.output("out", planned.out, params.out);
  check.output("lse", planned.lse, params.lse);
  check.output("max_logits", planned.max_logits, params.max_logits);
  check.output("out_residual", planned.out_residual, params.out_residual);
  check.output("softmax_state", planned.softmax_state, params.softmax_state);
  check.option("has_flash_mla_lse", planned.has_flash_mla_lse, params.has_flash_mla_lse);
  host::check_saved_layouts(params.out, params.out_residual, params.softmax_state);
}

SparseTiles tiles_of(const Device& device, const KernelId& kernel) {
  return kernels::sparse_tiles({device.family, kernel.path, kernel.dtype}, kernel.size, kernel.variant);
}

// Tall tiles take the calls that fill over half of one.
KernelId choose_kernel(const SparseAttentionParams& params, const Device& device, KernelPath path) {
  const bool has_records = is_fp8(params.k.dtype);
  KernelId kernel{"hip/sparse/forward.h",
                  "SparseForward",
                  params.q.dtype,
                  path,
                  host::sparse_size(params, params.out.size[3]),
                  has_records ? kernels::kTallRecordTiles : kernels::kTallTiles};
  if (path == KernelPath::scalar || kernel.size == kernels::kSmallSparseSize ||
      2 * host::unit_rows(params) <= tiles_of(device, kernel).rows)
    kernel.variant = has_records ? kernels::kShortRecordTiles : kernels::kShortTiles;
  return kernel;
}

// A split's partial results then take less time to write and to read than its keys.
int fewest_keys(const SparseTiles& tiles) { return std::max(64, 2 * tiles.rows); }

int64_t most_keys(const SparseAttentionParams& params) {
  if (params.block_table) return params.block_table->size[1] * params.k.size[1];
  return (params.indices ? params.indices->size[2] : 0) +
         (params.extra_indices ? params.extra_indices->size[2] : 0);
}

// Lists are split until the device is full. With a block table the kernel does that, by the real lengths.
void split_lists(const SparseAttentionParams& params, const Device& device, const SparseTiles& tiles,
                 SparseAttentionPlan& plan) {
  constexpr int64_t kMostSplits = 128;
  const int64_t lists = host::list_count(params);
  const int64_t workgroups_of_piece =
      params.k.size[2] * ceil_div<int64_t>(host::unit_rows(params), tiles.rows);
  const int64_t pieces = int64_t{device.compute_units} * tiles.occupancy / workgroups_of_piece;
  const bool follows_lengths = params.block_table && lists > 1;
  plan.splits = static_cast<int>(std::clamp<int64_t>(
      std::min(most_keys(params) / fewest_keys(tiles), pieces / (follows_lengths ? 1 : lists)), 1,
      kMostSplits));
  plan.pieces = lists * plan.splits;
  if (!follows_lengths || plan.splits == 1) return;
  plan.shares = static_cast<int>(pieces);
  plan.pieces = std::min(plan.pieces, lists + pieces);
}

// Returns the workspace's bytes.
int64_t place_partial_results(const SparseAttentionParams& params, const SparseAttentionPlan& plan,
                              void* workspace, kernels::SparseForwardArgs& args) {
  if (plan.splits == 1) return 0;
  host::WorkspaceParts parts(workspace);
  const int64_t rows = host::product_of({plan.pieces, params.k.size[2], host::unit_rows(params)});
  args.partial_pitch = ceil_div(static_cast<int>(params.out.size[3]), 4) * 4;
  args.partial_sums = parts.take<kernels::SparseRowSums>({rows});
  args.partial_out = parts.take<float>({rows, args.partial_pitch});
  args.sequence_pieces = parts.take<kernels::SequencePieces>({plan.shares > 0 ? params.q.size[0] : 0});
  return parts.bytes();
}

}  // namespace

SparseAttentionPlan plan_sparse_attention(const SparseAttentionParams& params, const Device& device,
                                          KernelPath path) {
  check_params(params);
  SparseAttentionPlan plan{.basis = {host::device_for_path(device, path), params}};
  plan.path = host::choose_path("sparse_attention", path, host::sparse_obstacles(params, device), device);
  plan.forward.kernel = choose_kernel(params, device, plan.path);
  if (params.lse.numel() == 0) return plan;

  const SparseTiles tiles = tiles_of(device, plan.forward.kernel);
  split_lists(params, device, tiles, plan);
  plan.forward = {plan.forward.kernel, host::sparse_workgroups(params, device, plan.pieces, tiles.rows),
                  tiles.threads(), tiles.lds_bytes()};
  plan.merge = {{"hip/sparse/merge.h", "SparseMerge", params.q.dtype},
                plan.splits > 1 ? params.lse.numel() : 0,
                kernels::kSparseMergeThreads};
  kernels::SparseForwardArgs unused{};
  plan.workspace_bytes = place_partial_results(params, plan, nullptr, unused);
  return plan;
}

Explanation explain_sparse_attention(const SparseAttentionParams& params, const Device& device,
                                     KernelPath path) {
  const SparseAttentionPlan plan = plan_sparse_attention(params, device, path);
  Explanation explanation = host::explain_plan(path, plan.path, host::sparse_obstacles(params, device),
                                               plan.workspace_bytes, {plan.forward, plan.merge});
  const SparseTiles tiles = tiles_of(device, plan.forward.kernel);
  explanation.tiles = {{"rows", tiles.rows},
                       {"keys", tiles.keys},
                       {"key_splits", plan.splits},
                       {"reads_each_row_once", params.v ? 0 : 1}};
  return explanation;
}

void launch_sparse_attention(const SparseAttentionParams& params, const SparseAttentionPlan& plan,
                             void* workspace, Queue& queue) {
  check_launch(params, plan, queue.device());
  host::require_workspace(workspace, plan.workspace_bytes);
  if (plan.forward.workgroups == 0) return;
  const SparseTiles tiles = tiles_of(plan.basis.device, plan.forward.kernel);
  kernels::SparseForwardArgs args{};
  args.inputs = host::sparse_args(params, plan.basis.device, params.out.size[3], plan.pieces, tiles.rows);
  args.out = host::heads_view(params.out);
  args.lse = host::heads_first_view(params.lse);
  if (params.max_logits) args.max_logits = host::heads_first_view(*params.max_logits);
  args.has_flash_mla_lse = params.has_flash_mla_lse;
  if (params.out_residual) args.out_residual = params.out_residual->data;
  if (params.softmax_state)
    args.softmax_state = static_cast<kernels::SoftmaxState*>(params.softmax_state->data);
  args.splits = kernels::Divisor::of(plan.splits);
  args.fewest_keys = fewest_keys(tiles);
  args.shares = plan.shares;
  place_partial_results(params, plan, workspace, args);
  queue.launch(plan.forward, &args);
  if (plan.merge.workgroups > 0) queue.launch(plan.merge, &args);
}

}  // namespace hipattn
