// Plans and launches the indexer's scores of listed keys, and its backward.
#include "hipattn/indexer_training.h"

#include <algorithm>

#include "hip/indexer/gradient_args.h"
#include "hip/indexer/gradient_tiles.h"
#include "host/common/path_choice.h"
#include "host/indexer/checks.h"
#include "host/indexer/inputs.h"

namespace hipattn {
namespace {

using host::product_of;
using kernels::ceil_div;
using kernels::Divisor;
using kernels::IndexerGradientArgs;
using kernels::RowResults;
using Indices = std::optional<TensorView<3>>;
using Tiles = kernels::IndexerGradientTiles;

constexpr int64_t kFloatBytes = sizeof(float);

Divisor divisor_of(int64_t count) { return Divisor::of(static_cast<int>(count)); }

// The length of a row of scores.
int64_t slots_of(const IndexerInputs& inputs, const Indices& indices) {
  return indices ? indices->size[2] : inputs.k.size[1];
}

// Returns the shape of the scores.
std::array<int64_t, 3> check_inputs(const IndexerInputs& inputs, const Indices& indices) {
  host::check_indexer_inputs(inputs);
  const auto q = host::CppApi::operand("q", inputs.q);
  q.require_float();
  host::require(!inputs.block_table,
                "paged keys have no gradient and no listed scores, but there is a block_table");
  if (indices) {
    host::check_indexer_lists(host::CppApi::operand("indices", indices), q);
    host::require(!inputs.causal && !inputs.k_start && !inputs.k_end,
                  "indices says which keys a token sees, so it can't go with causal, k_start or k_end");
  }
  return {inputs.q.size[0], inputs.q.size[1], slots_of(inputs, indices)};
}

template <int Rank>
void check_gradient(const char* name, const std::optional<TensorView<Rank>>& gradient,
                    const TensorView<Rank>& input) {
  if (gradient) host::require_tensor(name, *gradient, input.dtype, input.size);
}

template <int Rank>
bool has_elements(const std::optional<TensorView<Rank>>& view) {
  return view && !host::has_zero(view->size);
}

host::PathObstacles obstacles_to(const IndexerInputs& inputs, const Device& device) {
  return {host::matrix_obstacle(device, inputs.q.dtype)};
}

int64_t counted(std::initializer_list<int64_t> grid) {
  host::require_count("the number of workgroups", product_of(grid));
  return product_of(grid);
}

// How a launch of gradients.h divides one batch.
struct Grid {
  int64_t slices, tiles, groups;
};

Grid grid_of(const IndexerInputs& inputs, int64_t rows, int64_t groups, bool makes_products) {
  return {makes_products ? ceil_div<int64_t>(inputs.q.size[3], Tiles::kDepth) : 1,
          ceil_div<int64_t>(rows, Tiles::kRows), groups};
}

Grid query_grid(const IndexerBackwardParams& params) {
  return grid_of(params, params.q.size[2], params.q.size[1], has_elements(params.grad_q));
}

Grid key_grid(const IndexerBackwardParams& params, int64_t groups) {
  return grid_of(params, slots_of(params, params.indices), groups, true);
}

Grid score_grid(const SparseIndexerParams& params) {
  return grid_of(params, params.indices.size[2], params.q.size[1], false);
}

Launch gradients_launch(const IndexerInputs& inputs, const Device& device, KernelPath path, Grid grid) {
  const Tiles tiles{{device.family, path, inputs.q.dtype}};
  return {{"hip/indexer/gradients.h", "IndexerGradients", inputs.q.dtype, path, Tiles::kDepth},
          counted({inputs.q.size[0], grid.slices, grid.tiles, grid.groups}),
          tiles.threads(),
          tiles.lds_bytes()};
}

// Of one f32 copy of k, in whole 16-byte vectors.
int64_t sum_bytes(const IndexerInputs& inputs) {
  const auto& [batch, keys, head_size] = inputs.k.size;
  return ceil_div<int64_t>(batch * keys * head_size * kFloatBytes, kernels::kChunkBytes) *
         kernels::kChunkBytes;
}

void plan_key_gradient(IndexerBackwardPlan& plan, const IndexerBackwardParams& params) {
  const Device& device = plan.basis.device;
  const auto& [batch, keys, head_size] = params.k.size;
  const int64_t tokens = params.q.size[1];
  const int64_t slots = slots_of(params, params.indices);
  plan.key_sums = {{"hip/indexer/key_sums.h", "IndexerKeySums"},
                   counted({batch, ceil_div<int64_t>(keys, kernels::kKeySumKeys)}),
                   kernels::kKeySumThreads};
  if (tokens == 0 || slots == 0) return;

  // With the count of its workgroups in range, a group's bytes can't overflow.
  const int64_t group_workgroups =
      gradients_launch(params, device, plan.path, key_grid(params, 1)).workgroups;
  const int64_t group_bytes = batch * slots * head_size * kFloatBytes;
  const int64_t fitting = std::clamp<int64_t>(params.workspace_limit / group_bytes, 1, tokens);
  if (params.indices) {
    const int64_t most = std::min(fitting, host::kMaxCount / slots);
    plan.token_groups = ceil_div(tokens, ceil_div(tokens, most));
    plan.clear = plan.key_sums;
    // Each owner reads all the lists, so there are no more than run at once, or than have work.
    const int64_t owners = std::min(ceil_div<int64_t>(device.compute_units, batch),
                                    ceil_div<int64_t>(plan.token_groups * slots, kernels::kScatterThreads));
    plan.scatter = {{"hip/indexer/key_scatter.h", "IndexerKeyScatter"},
                    counted({batch, owners}),
                    kernels::kScatterThreads,
                    sizeof(kernels::ScatterLds)};
    plan.workspace_bytes = sum_bytes(params);
  } else {
    // Enough workgroups to even out a causal triangle.
    constexpr int64_t kWorkgroupsPerCu = 8;
    plan.token_groups =
        std::min(fitting, ceil_div(kWorkgroupsPerCu * device.compute_units, group_workgroups));
  }
  plan.key_terms = gradients_launch(params, device, plan.path, key_grid(params, plan.token_groups));
  plan.workspace_bytes += plan.token_groups * group_bytes;
}

IndexerGradientArgs gradient_args(const IndexerInputs& inputs, const Indices& indices) {
  const kernels::IndexerScoresArgs scores = host::indexer_args(inputs);
  IndexerGradientArgs args{};
  args.q = scores.q;
  args.k = scores.keys.k;
  args.weights = scores.weights;
  args.k_scale = scores.keys.k_scale;
  args.visibility = scores.visibility;
  args.heads = scores.heads;
  args.head_size = static_cast<int>(inputs.q.size[3]);
  args.slots = static_cast<int>(slots_of(inputs, indices));
  args.indices = host::strided(indices);
  // An empty list may have no address, and would pass for no list.
  if (args.slots == 0) args.visibility.keys = 0;
  args.scale = inputs.scale;
  args.tokens = {0, static_cast<int>(inputs.q.size[1])};
  return args;
}

template <int Rank>
RowResults results_in(const TensorView<Rank>& view) {
  return {view.data,
          {view.stride[0], view.stride[1], view.stride[2]},
          view.dtype,
          host::has_aligned_runs(view, Rank - 1)};
}

void launch_gradients(Launch launch, IndexerGradientArgs args, int64_t batch, Grid grid, Queue& queue) {
  if (launch.workgroups == 0) return;
  args.slices = divisor_of(grid.slices);
  args.tiles = divisor_of(grid.tiles);
  args.groups = divisor_of(grid.groups);
  launch.workgroups = batch * grid.slices * grid.tiles * grid.groups;
  queue.launch(launch, &args);
}

void launch_key_sums(const Launch& launch, const void* terms, int64_t count, const TensorView<3>& out,
                     Queue& queue) {
  const kernels::IndexerKeySumArgs args{static_cast<const float*>(terms),
                                        static_cast<int>(count),
                                        static_cast<int>(out.size[1]),
                                        divisor_of(out.size[2]),
                                        divisor_of(launch.workgroups / out.size[0]),
                                        {out.data, {out.stride[0], 0, out.stride[1]}, out.dtype, false}};
  queue.launch(launch, &args);
}

// Leaves in `workspace` the terms that make up each key's gradient, and returns their number.
int64_t launch_key_terms(const IndexerBackwardParams& params, const IndexerBackwardPlan& plan,
                         IndexerGradientArgs args, void* workspace, Queue& queue) {
  if (plan.key_terms.workgroups == 0) return 0;
  const int64_t batch = params.k.size[0];
  const auto launch_into = [&](void* terms, int64_t groups) {
    args.products = results_in(dense_view<4>(terms, DType::f32, {batch, groups, args.slots, args.head_size}));
    launch_gradients(plan.key_terms, args, batch, key_grid(params, groups), queue);
  };
  if (!params.indices) {
    launch_into(workspace, plan.token_groups);
    return plan.token_groups;
  }
  launch_key_sums(plan.clear, nullptr, 0, dense_view<3>(workspace, DType::f32, params.k.size), queue);
  auto* sums = static_cast<float*>(workspace);
  float* terms = sums + sum_bytes(params) / kFloatBytes;
  for (int64_t first = 0; first < params.q.size[1]; first += plan.token_groups) {
    const int64_t tokens = std::min(plan.token_groups, params.q.size[1] - first);
    args.tokens = {static_cast<int>(first), static_cast<int>(first + tokens)};
    launch_into(terms, tokens);
    const kernels::IndexerKeyScatterArgs scatter{terms,
                                                 args.indices,
                                                 args.tokens.start,
                                                 static_cast<int>(tokens * args.slots),
                                                 Divisor::of(args.slots),
                                                 args.visibility.keys,
                                                 args.head_size,
                                                 divisor_of(plan.scatter.workgroups / batch),
                                                 sums};
    queue.launch(plan.scatter, &scatter);
  }
  return 1;
}

void check_launch(const IndexerBackwardParams& params, const IndexerBackwardPlan& plan,
                  const Device& device) {
  const IndexerBackwardParams& planned = plan.basis.params;
  host::LaunchChecker check(plan.basis.device, device);
  host::compare_indexer_inputs(check, planned, params);
  check.input("indices", planned.indices, params.indices);
  check.input("grad_out", planned.grad_out, params.grad_out);
  check.option("workspace_limit", planned.workspace_limit, params.workspace_limit);
  const auto output = [&](const char* name, const auto& planned_view, const auto& view) {
    check.output(name, planned_view, view);
    if (view) host::require_contiguous_rows(name, *view);
  };
  output("grad_q", planned.grad_q, params.grad_q);
  output("grad_k", planned.grad_k, params.grad_k);
  output("grad_weights", planned.grad_weights, params.grad_weights);
}

Explanation explain(const IndexerInputs& inputs, const Device& device, KernelPath requested,
                    KernelPath chosen, int64_t workspace_bytes, const std::vector<Launch>& launches) {
  Explanation explanation =
      host::explain_plan(requested, chosen, obstacles_to(inputs, device), workspace_bytes, launches);
  explanation.tiles = {{"rows", Tiles::kRows},
                       {"step", Tiles{{device.family, chosen, inputs.q.dtype}}.step_rows()},
                       {"depth", Tiles::kDepth}};
  return explanation;
}

}  // namespace

SparseIndexerPlan plan_sparse_indexer_scores(const SparseIndexerParams& params, const Device& device,
                                             KernelPath path) {
  host::require_tensor("out", params.out, DType::f32, check_inputs(params, params.indices));
  SparseIndexerPlan plan{.basis = {host::device_for_path(device, path), params}};
  const Device& planned = plan.basis.device;
  plan.path = host::choose_path("sparse_indexer_scores", path, obstacles_to(params, planned), planned);
  plan.scores = gradients_launch(params, planned, plan.path, score_grid(params));
  return plan;
}

IndexerBackwardPlan plan_indexer_backward(const IndexerBackwardParams& params, const Device& device,
                                          KernelPath path) {
  host::require_tensor("grad_out", params.grad_out, DType::f32, check_inputs(params, params.indices));
  check_gradient("grad_q", params.grad_q, params.q);
  check_gradient("grad_k", params.grad_k, params.k);
  check_gradient("grad_weights", params.grad_weights, params.weights);
  IndexerBackwardPlan plan{.basis = {host::device_for_path(device, path), params}};
  const Device& planned = plan.basis.device;
  plan.path = host::choose_path("indexer_backward", path, obstacles_to(params, planned), planned);
  if (has_elements(params.grad_q) || has_elements(params.grad_weights))
    plan.queries = gradients_launch(params, planned, plan.path, query_grid(params));
  if (has_elements(params.grad_k)) plan_key_gradient(plan, params);
  return plan;
}

Explanation explain_sparse_indexer_scores(const SparseIndexerParams& params, const Device& device,
                                          KernelPath path) {
  const SparseIndexerPlan plan = plan_sparse_indexer_scores(params, device, path);
  return explain(params, device, path, plan.path, 0, {plan.scores});
}

Explanation explain_indexer_backward(const IndexerBackwardParams& params, const Device& device,
                                     KernelPath path) {
  const IndexerBackwardPlan plan = plan_indexer_backward(params, device, path);
  Explanation explanation = explain(params, device, path, plan.path, plan.workspace_bytes,
                                    {plan.queries, plan.clear, plan.key_terms, plan.scatter, plan.key_sums});
  explanation.tiles.emplace_back(params.indices ? "window_tokens" : "token_splits", plan.token_groups);
  return explanation;
}

void launch_sparse_indexer_scores(const SparseIndexerParams& params, const SparseIndexerPlan& plan,
                                  void* /*workspace*/, Queue& queue) {
  const SparseIndexerParams& planned = plan.basis.params;
  host::LaunchChecker check(plan.basis.device, queue.device());
  host::compare_indexer_inputs(check, planned, params);
  check.input("indices", planned.indices, params.indices);
  check.output("out", planned.out, params.out);
  host::require_contiguous_rows("out", params.out);
  IndexerGradientArgs args = gradient_args(params, params.indices);
  args.sums = results_in(params.out);
  launch_gradients(plan.scores, args, params.q.size[0], score_grid(params), queue);
}

void launch_indexer_backward(const IndexerBackwardParams& params, const IndexerBackwardPlan& plan,
                             void* workspace, Queue& queue) {
  check_launch(params, plan, queue.device());
  host::require_workspace(workspace, plan.workspace_bytes);
  IndexerGradientArgs args = gradient_args(params, params.indices);
  args.grad = host::strided(params.grad_out);
  IndexerGradientArgs queries = args;
  queries.holds_heads = true;
  if (has_elements(params.grad_q)) queries.products = results_in(*params.grad_q);
  if (params.grad_weights) queries.sums = results_in(*params.grad_weights);
  launch_gradients(plan.queries, queries, params.q.size[0], query_grid(params), queue);
  if (!has_elements(params.grad_k)) return;
  launch_key_sums(plan.key_sums, workspace, launch_key_terms(params, plan, args, workspace, queue),
                  *params.grad_k, queue);
}

}  // namespace hipattn
