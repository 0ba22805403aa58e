// Plans and launches the indexer's scores and top-k.
#include "hipattn/indexer.h"

#include <algorithm>
#include <cmath>

#include "hip/indexer/tiles.h"
#include "host/common/path_choice.h"
#include "host/common/plan_basis.h"
#include "host/common/tuning.h"
#include "host/indexer/checks.h"
#include "host/indexer/hook.h"
#include "host/indexer/inputs.h"
#include "host/indexer/page_check.h"

namespace hipattn {
namespace {

using host::hook_for;
using host::IndexerHook;
using kernels::ceil_div;
using kernels::Divisor;
using kernels::IndexerTiles;

// No plan reads pos0, which moves with each step of decoding.
template <class Visitor>
void list_params(const IndexerInputs& inputs, const TensorView<3>& out, Visitor& visitor) {
  visitor.input("q", inputs.q);
  visitor.input("k", inputs.k);
  visitor.input("weights", inputs.weights);
  visitor.input("k_scale", inputs.k_scale);
  visitor.input("positions", inputs.positions);
  visitor.input("k_start", inputs.k_start);
  visitor.input("k_end", inputs.k_end);
  visitor.input("block_table", inputs.block_table);
  visitor.option("scale", inputs.scale);
  visitor.option("round_to_half", inputs.round_to_half);
  visitor.option("use_fast_accum", inputs.use_fast_accum);
  visitor.option("causal", inputs.causal);
  visitor.option("ratio", inputs.ratio);
  visitor.option("paged_keys", inputs.paged_keys);
  visitor.output("out", out);
}

template <class Visitor>
void list_params(const IndexerScoresParams& params, Visitor visitor) {
  list_params(params, params.out, visitor);
}

template <class Visitor>
void list_params(const IndexerTopkParams& params, Visitor visitor) {
  list_params(params, params.out, visitor);
  visitor.option("workspace_limit", params.workspace_limit);
}

host::PathObstacles obstacles_to(const IndexerInputs& inputs, const Device& device) {
  const char* narrow = host::matrix_obstacle(device, DType::f16);
  const bool keeps_f32 = inputs.q.dtype == DType::f32 && !inputs.round_to_half;
  if (narrow == nullptr && keeps_f32)
    narrow = "it would round fp32 inputs to fp16, which needs round_to_half";
  const int64_t head_size = inputs.q.size[3];
  const bool prefers_rocwmma = head_size > 64 && head_size <= 128 &&
                               host::tuned_candidate(device, {host::Tunable::indexer, 128, inputs.q.dtype}) ==
                                   host::Candidate::rocwmma;
  return {keeps_f32 && has_matrix_product(device.family, DType::f32) ? nullptr : narrow,
          device.has_rocwmma ? narrow : "this build has no rocWMMA kernel for the target", prefers_rocwmma};
}

constexpr const char* kPipelinedBody = "PipelinedIndexerScores";

int64_t padded_heads(const IndexerInputs& inputs) {
  return ceil_div<int64_t>(inputs.q.size[2], kernels::kStepHeads) * kernels::kStepHeads;
}

// The pipelined kernel gives the same bits as `plain`.
bool suits_pipeline(const KernelId& plain, const IndexerInputs& inputs, const Device& device) {
  if (plain.path != KernelPath::matrix || plain.dtype == DType::f32 || plain.size > 128 ||
      padded_heads(inputs) > kernels::kMaxBlockWeights ||
      host::tuned_candidate(device, {host::Tunable::indexer, plain.size, inputs.q.dtype}) ==
          host::Candidate::alternative) {
    return false;
  }
  const kernels::IndexerScoresArgs args = host::indexer_args(inputs);
  // Heads must not overlap, as the end of a buffer hides those past the last.
  const bool has_rows = args.q.access == kernels::Access::chunks && args.q.stride[2] >= args.head_size &&
                        args.q.stride[2] <= kernels::kMaxWholeRowStride;
  const bool has_keys =
      kernels::ProductKind{device.family, plain.path, plain.dtype}.keeps_resident_in_registers()
          ? args.keys.has_aligned_words
          : args.keys.k.access == kernels::Access::chunks;
  return has_rows && has_keys && args.head_size > 0 &&
         args.head_size % (kernels::kChunkBytes / element_bytes(plain.dtype)) == 0;
}

KernelId plain_kernel(KernelId kernel) {
  kernel.header = "hip/indexer/scores.h";
  kernel.body = "IndexerScores";
  kernel.size = std::max(kernel.size, 128);
  return kernel;
}

KernelId kernel_for(const IndexerInputs& inputs, const Device& device, KernelPath path) {
  const int64_t head_size = inputs.q.size[3];
  const DType dtype = inputs.q.dtype;
  KernelId kernel{"hip/indexer/scores.h",      "IndexerScores", dtype, path, head_size <= 128 ? 128 : 256,
                  kernels::kStoredAsMultiplied};
  if (path == KernelPath::rocwmma) {
    kernel.header = "hip/indexer/scores_rocwmma.h";
    kernel.body = "IndexerRocwmma";
  }
  if (is_fp8(dtype)) {
    const bool has_units = path == KernelPath::matrix && kernel.size == 128 && inputs.k.dtype == dtype &&
                           has_matrix_product(device.family, dtype);
    if (!has_units) kernel.variant = kernels::kStoredAsFp8;
  } else if (dtype == DType::f32) {
    if (path != KernelPath::scalar && inputs.round_to_half) kernel.variant = kernels::kStoredAsF32;
  } else if (path == KernelPath::matrix && head_size <= 64) {
    kernel.size = 64;
  }
  if (kernel.variant != kernels::kStoredAsMultiplied) kernel.dtype = DType::f16;
  if (const auto* hook = hook_for<IndexerHook>(device)) {
    if (const std::optional<KernelId> specialized = hook->kernel(kernel, inputs)) return *specialized;
  }
  if (suits_pipeline(kernel, inputs, device)) {
    kernel.header = "hip/indexer/scores_pipelined.h";
    kernel.body = kPipelinedBody;
  } else if (path == KernelPath::matrix) {
    return plain_kernel(kernel);
  }
  return kernel;
}

bool is_pipelined(const KernelId& kernel) { return std::string_view(kernel.body) == kPipelinedBody; }

IndexerTiles tiles_of(const KernelId& kernel, const Device& device) {
  return kernels::indexer_tiles(device.family, kernel.path, kernel.dtype, kernel.size, kernel.variant)
      .pipelined(is_pipelined(kernel));
}

// A block pays once for its start and for each tile of keys, so large blocks are efficient. But the device
// idles through the last round unless there are many, or its blocks are cut small.
void divide_work(IndexerPlan& plan, const IndexerTiles& tiles, int64_t key_tiles, int64_t most_tokens,
                 const Device& device) {
  constexpr int64_t kRounds = 16;
  constexpr int64_t kFewRounds = 4;
  constexpr int64_t kEfficientWork = 8;
  const int64_t room = int64_t{device.compute_units} * tiles.blocks_per_unit;
  const int64_t rows = plan.window_batches * plan.window_tokens;
  // In tiles of keys for one token. The product of three counts could overflow.
  const auto share = static_cast<int64_t>(std::min(
      std::ceil(static_cast<double>(rows) * static_cast<double>(key_tiles) / static_cast<double>(room)),
      1e9));
  const auto work_for = [&](int64_t rounds) {
    return std::clamp<int64_t>(std::max(share / rounds, std::min(share, kEfficientWork)), 1, most_tokens);
  };

  const int64_t groups = ceil_div(plan.window_tokens, work_for(kFewRounds));
  plan.block_tokens = static_cast<int>(ceil_div(plan.window_tokens, groups));
  int64_t splits = ceil_div(key_tiles, std::max<int64_t>(work_for(kRounds) / plan.block_tokens, 1));

  // Where a few blocks would start a round of their own, the others grow by up to a quarter instead.
  const int64_t all_groups = plan.window_batches * groups;
  if (all_groups <= room) {
    const int64_t rounds = all_groups * splits / room;
    const int64_t fewer = rounds * room / all_groups;
    if (rounds > 0 && rounds < kFewRounds &&
        4 * ceil_div(key_tiles, fewer) <= 5 * ceil_div(key_tiles, splits))
      splits = fewer;
  }
  plan.key_splits = static_cast<int>(splits);
  // Half a round of blocks is cut small.
  if (plan.block_tokens >= 2 * kEfficientWork)
    plan.tail_groups = static_cast<int>((room + splits) / (2 * splits));
}

int64_t score_blocks(const IndexerPlan& plan, int64_t batches, int64_t tokens) {
  int64_t groups = batches * ceil_div<int64_t>(tokens, plan.block_tokens);
  groups += std::min<int64_t>(groups, plan.tail_groups) * (kernels::kTailParts - 1);
  host::require_count("the number of workgroups", groups);
  return groups * plan.key_splits;
}

template <class Params>
IndexerPlan plan_window(const char* op, const Params& inputs, int64_t batches, int64_t tokens,
                        const Device& device, KernelPath path) {
  IndexerPlan plan;
  const Device& planned = host::record_device(plan.basis, device, path);
  list_params(inputs, host::BasisRecorder(plan.basis));
  plan.path = host::choose_path(op, path, obstacles_to(inputs, planned), planned);
  plan.window_batches = batches;
  plan.window_tokens = tokens;
  const KernelId kernel = kernel_for(inputs, planned, plan.path);
  const IndexerTiles tiles = tiles_of(kernel, planned);
  plan.scores = {kernel, 0, tiles.threads(), tiles.lds_bytes()};

  const int64_t key_tiles = ceil_div<int64_t>(host::key_count(inputs), tiles.keys());
  if (batches == 0 || tokens == 0 || key_tiles == 0) return plan;
  plan.page_check = host::plan_page_check(inputs);
  if (const auto* hook = hook_for<IndexerHook>(kernel)) {
    hook->divide_work(plan, inputs);
    return plan;
  }
  int64_t most_tokens = kernels::kMaxBlockTokens;
  if (tiles.is_pipelined)
    most_tokens = std::min(most_tokens, kernels::kMaxBlockWeights / padded_heads(inputs));
  divide_work(plan, tiles, key_tiles, most_tokens, planned);
  plan.scores.workgroups = score_blocks(plan, batches, tokens);
  host::require_count("the number of workgroups", plan.scores.workgroups);
  return plan;
}

decltype(Explanation::tiles) tile_sizes(const IndexerInputs& inputs, const IndexerPlan& plan,
                                        const Device& device) {
  const KernelId& kernel = plan.scores.kernel;
  const IndexerTiles tiles = tiles_of(kernel, device);
  const auto* hook = plan.scores.workgroups > 0 ? hook_for<IndexerHook>(kernel) : nullptr;
  const auto tile =
      hook != nullptr ? hook->tile(plan, inputs) : IndexerHook::Tile{tiles.keys(), kernels::kStepHeads};
  return {{"keys", tile.keys},
          {"tokens", plan.block_tokens},
          {"heads", tile.heads},
          {"depth", tiles.step_depth},
          {"key_splits", plan.key_splits}};
}

Explanation explain(const IndexerInputs& inputs, const IndexerPlan& plan, const Device& device,
                    KernelPath requested) {
  Explanation explanation{plan.path,
                          {},
                          tile_sizes(inputs, plan, device),
                          plan.workspace_bytes,
                          host::paths_passed_over(requested, plan.path, obstacles_to(inputs, device))};
  for (const Launch& launch : {plan.scores, plan.select, plan.page_check}) {
    if (launch.workgroups > 0) explanation.launches.push_back(launch);
  }
  return explanation;
}

template <class Params>
void check_launch(const Params& params, const IndexerPlan& plan, const Device& device) {
  list_params(params, host::LaunchChecker(plan.basis, device));
  host::check_indexer_numbers(params.scale, params.ratio, params.pos0);
  host::require_contiguous_rows("out", params.out);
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
  if (is_pipelined(kernel) && suits_pipeline(kernel, inputs, plan.basis.device)) {
    args.padded_heads = Divisor::of(static_cast<int>(padded_heads(inputs)));
  } else if (is_pipelined(kernel)) {  // a plan serves any strides
    launch.kernel = plain_kernel(kernel);
    launch.lds_bytes = tiles_of(kernel, plan.basis.device).lds_bytes();
  }
  // What is converted on the way must fill its slices.
  const int unit = kernel.variant == kernels::kStoredAsMultiplied
                       ? kernels::kChunkBytes / element_bytes(kernel.dtype)
                       : tiles_of(kernel, plan.basis.device).step_depth;
  args.has_whole_rows = args.q.access == kernels::Access::chunks && args.head_size > 0 &&
                        args.head_size % unit == 0 && args.q.stride[2] >= 0 &&
                        args.q.stride[2] <= kernels::kMaxWholeRowStride;
  args.block_tokens = plan.block_tokens;
  args.token_groups = Divisor::of(ceil_div(args.rows.tokens.value, plan.block_tokens));
  args.first_tail_group =
      std::max(static_cast<int>(out.size[0]) * args.token_groups.value - plan.tail_groups, 0);
  args.key_splits = Divisor::of(plan.key_splits);
  launch.workgroups = score_blocks(plan, out.size[0], out.size[1]);
  queue.launch(launch, &args);
}

}  // namespace

IndexerPlan plan_indexer_scores(const IndexerScoresParams& params, const Device& device, KernelPath path) {
  host::check_indexer_inputs(params);
  const int64_t batches = params.q.size[0];
  const int64_t tokens = params.q.size[1];
  host::require_tensor("out", params.out, DType::f32, {batches, tokens, host::key_count(params)});
  return plan_window("indexer_scores", params, batches, tokens, device, path);
}

IndexerPlan plan_indexer_topk(const IndexerTopkParams& params, const Device& device, KernelPath path) {
  host::check_indexer_inputs(params);
  const int64_t batches = params.q.size[0];
  const int64_t tokens = params.q.size[1];
  host::require_tensor("out", params.out, DType::i32, {batches, tokens, params.out.size[2]});
  host::require_count("topk", params.out.size[2]);
  if (params.out.numel() == 0) return plan_window("indexer_topk", params, 0, 0, device, path);

  // A window is some whole batches, or some tokens of one. Windows are as even as their number allows.
  const int64_t row_bytes = host::key_count(params) * element_bytes(DType::f32);
  const int64_t rows =
      std::clamp<int64_t>(params.workspace_limit / std::max<int64_t>(row_bytes, 1), 1, host::kMaxCount);
  const auto even_part = [](int64_t count, int64_t most) { return ceil_div(count, ceil_div(count, most)); };
  IndexerPlan plan =
      plan_window("indexer_topk", params, even_part(batches, std::max<int64_t>(rows / tokens, 1)),
                  even_part(tokens, rows), device, path);
  plan.select = {{"hip/indexer/select.h", "IndexerSelect", DType::f32, KernelPath::scalar, 0, 0},
                 plan.window_batches * plan.window_tokens,
                 kernels::kSelectThreads,
                 kernels::kSelectLdsBytes};
  plan.workspace_bytes = plan.select.workgroups * row_bytes;
  return plan;
}

Explanation explain_indexer_scores(const IndexerScoresParams& params, const Device& device, KernelPath path) {
  return explain(params, plan_indexer_scores(params, device, path), device, path);
}

Explanation explain_indexer_topk(const IndexerTopkParams& params, const Device& device, KernelPath path) {
  const IndexerPlan plan = plan_indexer_topk(params, device, path);
  Explanation explanation = explain(params, plan, device, path);
  explanation.tiles.emplace_back("window_rows", plan.select.workgroups);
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
  if (plan.select.workgroups == 0) return;
  host::require_workspace(workspace, plan.workspace_bytes);
  const auto& [all_batches, all_tokens, topk] = params.out.size;
  kernels::IndexerScoresArgs scores = host::indexer_args(params);
  kernels::IndexerSelectArgs select{static_cast<const float*>(workspace),
                                    scores.out_keys,
                                    scores.visibility,
                                    {},
                                    static_cast<int32_t*>(params.out.data),
                                    params.out.stride[0],
                                    params.out.stride[1],
                                    static_cast<int>(topk)};
  Launch select_launch = plan.select;
  for (int64_t batch = 0; batch < all_batches; batch += plan.window_batches) {
    for (int64_t token = 0; token < all_tokens; token += plan.window_tokens) {
      const int64_t batches = std::min(plan.window_batches, all_batches - batch);
      const int64_t tokens = std::min(plan.window_tokens, all_tokens - token);
      scores.rows = select.rows = {static_cast<int>(batch), static_cast<int>(token),
                                   Divisor::of(static_cast<int>(tokens))};
      if (plan.scores.workgroups > 0) {
        launch_window(scores, params, plan,
                      dense_view<3>(workspace, DType::f32, {batches, tokens, scores.out_keys}), queue);
      }
      select_launch.workgroups = batches * tokens;
      queue.launch(select_launch, &select);
    }
  }
  host::launch_page_check(plan.page_check, params, params.out, queue);
}

}  // namespace hipattn
