// Plans and launches the indexer's scores and top-k.
#include "hipattn/indexer.h"

#include <algorithm>
#include <cmath>

#include "host/common/plan_basis.h"
#include "host/indexer/checks.h"
#include "host/indexer/hook.h"
#include "host/indexer/inputs.h"
#include "host/indexer/kernels.h"
#include "host/indexer/page_check.h"
#include "host/indexer/select.h"

namespace hipattn {
namespace {

namespace indexer = host::indexer;
using host::hook_for;
using host::IndexerHook;
using kernels::ceil_div;
using kernels::Divisor;
using kernels::IndexerTiles;

template <class Params>
void check_launch(const Params& params, const IndexerPlan& plan, const Device& device) {
  const IndexerTopkParams& planned = plan.basis.params;
  host::LaunchChecker check(plan.basis.device, device);
  host::compare_indexer_inputs(check, planned, params);
  check.output("out", planned.out, params.out);
  if constexpr (std::is_same_v<Params, IndexerTopkParams>) {
    check.option("workspace_limit", planned.workspace_limit, params.workspace_limit);
    check.option("sorted", planned.sorted, params.sorted);
  }
  host::require_contiguous_rows("out", params.out);
}

// A workgroup pays once for its prologue and for each tile of keys, so large ones are efficient. But the
// device idles through the last round of workgroups, unless there are many rounds or the last is cut small.
void divide_work(IndexerPlan& plan, const IndexerTiles& tiles, int64_t key_tiles, int64_t most_tokens,
                 const Device& device) {
  constexpr int64_t kRounds = 16;
  constexpr int64_t kFewRounds = 4;
  constexpr int64_t kEfficientWork = 8;
  const int64_t round_size = int64_t{device.compute_units} * tiles.workgroups_per_cu;
  const int64_t rows = plan.window_batches * plan.window_tokens;
  // In tiles of keys for one token. The product of three counts could overflow.
  const auto share = static_cast<int64_t>(std::min(
      std::ceil(static_cast<double>(rows) * static_cast<double>(key_tiles) / static_cast<double>(round_size)),
      1e9));
  const auto work_for = [&](int64_t rounds) {
    return std::clamp<int64_t>(std::max(share / rounds, std::min(share, kEfficientWork)), 1, most_tokens);
  };

  const int64_t groups = ceil_div(plan.window_tokens, work_for(kFewRounds));
  plan.workgroup_tokens = static_cast<int>(ceil_div(plan.window_tokens, groups));
  int64_t splits = ceil_div(key_tiles, std::max<int64_t>(work_for(kRounds) / plan.workgroup_tokens, 1));

  // Where a few workgroups would start a round of their own, the others grow by up to a quarter instead.
  const int64_t all_groups = plan.window_batches * groups;
  if (all_groups <= round_size) {
    const int64_t rounds = all_groups * splits / round_size;
    const int64_t fewer = rounds * round_size / all_groups;
    if (rounds > 0 && rounds < kFewRounds &&
        4 * ceil_div(key_tiles, fewer) <= 5 * ceil_div(key_tiles, splits))
      splits = fewer;
  }
  plan.key_splits = static_cast<int>(splits);
  // Half a round of workgroups is cut small.
  if (plan.workgroup_tokens >= 2 * kEfficientWork)
    plan.tail_groups = static_cast<int>((round_size + splits) / (2 * splits));
}

int64_t score_workgroups(const IndexerPlan& plan, int64_t batches, int64_t tokens) {
  int64_t groups = batches * ceil_div<int64_t>(tokens, plan.workgroup_tokens);
  groups += std::min<int64_t>(groups, plan.tail_groups) * (kernels::kTailParts - 1);
  host::require_count("the number of workgroups", groups);
  return groups * plan.key_splits;
}

IndexerPlan plan_window(const char* op, const IndexerTopkParams& inputs, int64_t batches, int64_t tokens,
                        const Device& device, KernelPath path) {
  IndexerPlan plan{.basis = {host::device_for_path(device, path), inputs}};
  const Device& planned = plan.basis.device;
  plan.path = host::choose_path(op, path, indexer::obstacles_to(inputs, planned), planned);
  plan.window_batches = batches;
  plan.window_tokens = tokens;
  const KernelId kernel = indexer::choose_kernel(inputs, planned, plan.path);
  const IndexerTiles tiles = indexer::tiles_of(kernel, planned);
  plan.scores = {kernel, 0, tiles.threads(), tiles.lds_bytes()};
  plan.tile_keys = tiles.keys();
  plan.tile_heads = kernels::kStepHeads;

  const int64_t key_tiles = ceil_div<int64_t>(host::key_count(inputs), tiles.keys());
  if (batches == 0 || tokens == 0 || key_tiles == 0) return plan;
  plan.page_check = host::plan_page_check(inputs);
  if (const auto* hook = hook_for<IndexerHook>(kernel)) {
    hook->divide_work(plan, inputs);
    return plan;
  }
  int64_t most_tokens = kernels::kMaxWorkgroupTokens;
  if (tiles.is_pipelined)
    most_tokens = std::min(most_tokens, kernels::kMaxWorkgroupWeights / host::padded_heads(inputs));
  divide_work(plan, tiles, key_tiles, most_tokens, planned);
  plan.scores.workgroups = score_workgroups(plan, batches, tokens);
  host::require_count("the number of workgroups", plan.scores.workgroups);
  return plan;
}

Explanation explain(const IndexerInputs& inputs, const IndexerPlan& plan, const Device& device,
                    KernelPath requested) {
  const KernelId& kernel = plan.scores.kernel;
  std::vector<Launch> launches{plan.scores};
  launches.insert(launches.end(), plan.selects.begin(), plan.selects.end());
  launches.push_back(plan.page_check);
  Explanation explanation = host::explain_plan(requested, plan.path, indexer::obstacles_to(inputs, device),
                                               plan.workspace_bytes, launches);
  explanation.tiles = {{"keys", plan.tile_keys},
                       {"tokens", plan.workgroup_tokens},
                       {"heads", plan.tile_heads},
                       {"depth", indexer::tiles_of(kernel, device).step_depth},
                       {"key_splits", plan.key_splits}};
  if (plan.path == KernelPath::matrix && !kernel.is_specialized)
    indexer::needs_of(inputs, device, kernel.dtype).explain(explanation, {indexer::kPipelined});
  return explanation;
}

void launch_window(kernels::IndexerScoresArgs args, const IndexerInputs& inputs, const IndexerPlan& plan,
                   const TensorView<3>& out, Queue& queue) {
  args.out = static_cast<float*>(out.data);
  args.out_batch_stride = out.stride[0];
  args.out_token_stride = out.stride[1];
  if (const auto* hook = hook_for<IndexerHook>(plan.scores.kernel))
    return hook->enqueue(plan.scores.kernel, inputs, out.size[0], args, queue);
  Launch launch = plan.scores;
  const KernelId& kernel = launch.kernel;
  const Device& device = plan.basis.device;
  const IndexerTiles tiles = indexer::tiles_of(kernel, device);
  if (tiles.is_pipelined && indexer::needs_of(inputs, device, kernel.dtype).are_met_by(indexer::kPipelined)) {
    args.padded_heads = Divisor::of(static_cast<int>(host::padded_heads(inputs)));
  } else if (tiles.is_pipelined) {  // a plan serves any strides
    launch.kernel = indexer::general_kernel(kernel);
    const IndexerTiles general = indexer::tiles_of(launch.kernel, device);
    launch.threads = general.threads();
    launch.lds_bytes = general.lds_bytes();
  }
  // What is converted on the way must fill its slices.
  const int unit = kernel.variant == kernels::kStoredAsMultiplied
                       ? kernels::kChunkBytes / element_bytes(kernel.dtype)
                       : tiles.step_depth;
  args.has_whole_rows = args.q.access == kernels::Access::chunks && args.head_size > 0 &&
                        args.head_size % unit == 0 && args.q.stride[2] <= kernels::kMaxWholeRowStride;
  args.workgroup_tokens = plan.workgroup_tokens;
  args.token_groups = Divisor::of(ceil_div(args.rows.tokens.value, plan.workgroup_tokens));
  args.first_tail_group =
      std::max(static_cast<int>(out.size[0]) * args.token_groups.value - plan.tail_groups, 0);
  args.key_splits = Divisor::of(plan.key_splits);
  launch.workgroups = score_workgroups(plan, out.size[0], out.size[1]);
  queue.launch(launch, &args);
}

}  // namespace

IndexerPlan plan_indexer_scores(const IndexerScoresParams& params, const Device& device, KernelPath path) {
  host::check_indexer_inputs(params);
  const int64_t batches = params.q.size[0];
  const int64_t tokens = params.q.size[1];
  host::require_tensor("out", params.out, DType::f32, {batches, tokens, host::key_count(params)});
  const IndexerInputs& inputs = params;
  return plan_window("indexer_scores", {inputs, params.out}, batches, tokens, device, path);
}

IndexerPlan plan_indexer_topk(const IndexerTopkParams& params, const Device& device, KernelPath path) {
  host::check_indexer_inputs(params);
  const int64_t batches = params.q.size[0];
  const int64_t tokens = params.q.size[1];
  host::require_tensor("out", params.out, DType::i32, {batches, tokens, params.out.size[2]});
  host::require_count("topk", params.out.size[2]);
  if (params.out.numel() == 0) return plan_window("indexer_topk", params, 0, 0, device, path);

  // A window is some whole batches, or some tokens of one. Windows are as even as their number allows.
  const auto window_for = [&](detail::RowSharing sharing) {
    const int64_t row_bytes = std::max<int64_t>(host::select_workspace_bytes(params, sharing, 1), 1);
    const int64_t rows = std::clamp<int64_t>(params.workspace_limit / row_bytes, 1, host::kMaxCount);
    const auto even_part = [](int64_t count, int64_t most) { return ceil_div(count, ceil_div(count, most)); };
    return std::pair{even_part(batches, std::max<int64_t>(rows / tokens, 1)), even_part(tokens, rows)};
  };
  const auto [most_batches, most_tokens] = window_for({});
  const detail::RowSharing sharing = host::plan_row_sharing(params, most_batches * most_tokens, device);
  const auto [window_batches, window_tokens] = window_for(sharing);
  IndexerPlan plan = plan_window("indexer_topk", params, window_batches, window_tokens, device, path);
  plan.sharing = sharing;
  plan.selects = host::select_launches(params, sharing, window_batches * window_tokens);
  plan.workspace_bytes = host::select_workspace_bytes(params, sharing, window_batches * window_tokens);
  return plan;
}

Explanation explain_indexer_scores(const IndexerScoresParams& params, const Device& device, KernelPath path) {
  return explain(params, plan_indexer_scores(params, device, path), device, path);
}

Explanation explain_indexer_topk(const IndexerTopkParams& params, const Device& device, KernelPath path) {
  const IndexerPlan plan = plan_indexer_topk(params, device, path);
  Explanation explanation = explain(params, plan, device, path);
  explanation.tiles.emplace_back("window_rows", plan.window_batches * plan.window_tokens);
  if (plan.sharing.levels > 0) explanation.tiles.emplace_back("part_keys", plan.sharing.part_keys);
  return explanation;
}

void launch_indexer_scores(const IndexerScoresParams& params, const IndexerPlan& plan, void* /*workspace*/,
                           Queue& queue) {
  check_launch(params, plan, queue.device());
  if (plan.scores.workgroups == 0) return;
  kernels::IndexerScoresArgs args = host::indexer_args(params);
  args.rows = {0, 0, Divisor::of(static_cast<int>(params.q.size[1]))};
  args.writes_hidden_tiles = true;
  launch_window(args, params, plan, params.out, queue);
  host::launch_page_check(plan.page_check, params, params.out, queue);
}

void launch_indexer_topk(const IndexerTopkParams& params, const IndexerPlan& plan, void* workspace,
                         Queue& queue) {
  check_launch(params, plan, queue.device());
  if (plan.selects.empty()) return;
  host::require_workspace(workspace, plan.workspace_bytes);
  const int64_t all_batches = params.out.size[0];
  const int64_t all_tokens = params.out.size[1];
  kernels::IndexerScoresArgs scores = host::indexer_args(params);
  for (int64_t batch = 0; batch < all_batches; batch += plan.window_batches) {
    for (int64_t token = 0; token < all_tokens; token += plan.window_tokens) {
      const int64_t batches = std::min(plan.window_batches, all_batches - batch);
      const int64_t tokens = std::min(plan.window_tokens, all_tokens - token);
      scores.rows = {static_cast<int>(batch), static_cast<int>(token), Divisor::of(static_cast<int>(tokens))};
      if (plan.scores.workgroups > 0) {
        launch_window(scores, params, plan,
                      dense_view<3>(workspace, DType::f32, {batches, tokens, scores.out_keys}), queue);
      }
      host::launch_select(params, plan.sharing, scores, batches * tokens, workspace, queue);
    }
  }
  host::launch_page_check(plan.page_check, params, params.out, queue);
}

}  // namespace hipattn
