// Deals the indexer's work to Hopper's persistent workgroups.
#include <algorithm>
#include <numeric>

#include "hopper/common/target.h"
#include "hopper/indexer/tiles.h"
#include "host/common/checks.h"
#include "host/indexer/hook.h"
#include "host/indexer/inputs.h"
#include "host/indexer/kernels.h"

namespace hipattn::host {
namespace {

using kernels::ceil_div;
using kernels::Divisor;
using kernels::kStripKeys;

constexpr KernelSpec kScores{"persistent",
                             "hopper/indexer/scores.h",
                             "HopperIndexerScores",
                             {indexer::kManyHeads, indexer::kUnalignedQueries, indexer::kUnalignedKeys}};

// A smaller group would mostly wait for its keys.
constexpr int64_t kFewestTokens = 3;

bool has_lengths_on_device(const IndexerInputs& inputs) {
  return inputs.k_start || inputs.k_end || inputs.positions;
}

// Whether tokens may see very different numbers of keys. Pairs of groups then even out better than tiles do.
bool may_be_triangle(const IndexerInputs& inputs, int64_t tokens) {
  if (!inputs.causal && !has_lengths_on_device(inputs)) return false;
  return 3 * tokens / (inputs.causal ? inputs.ratio : 1) >= key_count(inputs);
}

// Whether the last tiles of every row may be empty, as in a cache that has room to grow.
bool may_end_early(const IndexerInputs& inputs) {
  if (has_lengths_on_device(inputs)) return true;
  return inputs.causal && (inputs.pos0 + inputs.q.size[1]) / inputs.ratio < key_count(inputs) / 8 * 7;
}

template <int Rank>
int copy_bytes(const TensorView<Rank>& rows) {
  const int64_t row_bytes = rows.size[Rank - 1] * element_bytes(rows.dtype);
  for (const int bytes : {16, 8, 4}) {
    if (row_bytes % bytes == 0 && has_aligned_runs(rows, Rank - 1, bytes)) return bytes;
  }
  return 0;
}

struct Schedule {
  Launch launch;
  int token_groups;  // of a batch
  int tile_keys, key_splits;
};

Schedule divide(const KernelId& kernel, const IndexerInputs& inputs, int64_t batches, int64_t tokens,
                const Device& device) {
  const auto tiles = kernels::hopper_indexer_tiles(kernel.dtype, kernel.size, kernel.variant);
  const int64_t keys = key_count(inputs);
  int64_t workgroups = device.compute_units;
  int64_t tile_keys = int64_t{tiles.strips()} * kStripKeys;
  const bool takes_whole_rows =
      may_be_triangle(inputs, tokens) && batches * tokens >= 2 * workgroups * kFewestTokens;
  // A lone long sequence spreads over the workgroups only if their number has no factor in common with the
  // groups'.
  const bool spreads_rows = !takes_whole_rows && has_lengths_on_device(inputs);
  if (spreads_rows) workgroups = (workgroups - 1) | 1;

  // What room the last round has goes to more groups, and then to narrower tiles.
  int64_t splits = takes_whole_rows ? 1 : ceil_div(keys, tile_keys);
  const int64_t round = takes_whole_rows ? 2 * workgroups : workgroups;
  // Packed sequences make a group's work hard to foresee, and more of them average out.
  const int64_t most_tokens = kernels::kMaxWorkgroupTokens / (takes_whole_rows && inputs.k_start ? 2 : 1);
  const int64_t fewest_groups = ceil_div(tokens, most_tokens);
  require_count("the number of workgroups", product_of({batches * fewest_groups, splits}));
  const int64_t room =
      std::min(ceil_div(batches * fewest_groups * splits, round) * round, kMaxCount) / batches;
  const int64_t groups = std::max(fewest_groups, std::min(room / splits, tokens / kFewestTokens));
  if (!takes_whole_rows) {
    tile_keys = kStripKeys * ceil_div(keys, room / groups * kStripKeys);
    splits = ceil_div(keys, tile_keys);
  }
  // Decode takes less time for an empty tile than for a work item's start. Memory bounds it, so workgroups
  // that have finished leave the rest more speed, and it can do with a few long work items.
  constexpr int64_t kDecodeRounds = 8;
  if (spreads_rows && tokens < 2 * kFewestTokens)
    splits = std::min(splits, std::max(kDecodeRounds * workgroups / batches, kDecodeRounds));
  while (spreads_rows && std::gcd(workgroups, batches * groups) > 1) --workgroups;

  return {
      {kernel, std::min(workgroups, batches * groups * splits), kernels::kHopperThreads, tiles.lds_bytes()},
      static_cast<int>(groups),
      static_cast<int>(tile_keys),
      static_cast<int>(splits)};
}

class HopperIndexer final : public Registered<IndexerHook> {
 public:
  using Registered::Registered;

  // wgmma's fp8 units keep too few bits of a sum where large products cancel, so they must be asked for.
  std::optional<KernelId> kernel(const KernelId& portable, const IndexerInputs& inputs,
                                 const Needs& needs) const override {
    const bool pays = is_fp8(portable.dtype) ? inputs.use_fast_accum : inputs.q.size[2] > kernels::kStepHeads;
    if (!pays || !needs.are_met_by(kScores) || portable.variant == kernels::kStoredAsFp8) return std::nullopt;
    return hopper_kernel(kScores, portable.dtype, portable.size, portable.variant);
  }

  void divide_work(IndexerPlan& plan, const IndexerInputs& inputs) const override {
    const Schedule schedule =
        divide(plan.scores.kernel, inputs, plan.window_batches, plan.window_tokens, plan.basis.device);
    plan.scores = schedule.launch;
    plan.workgroup_tokens = static_cast<int>(ceil_div<int64_t>(plan.window_tokens, schedule.token_groups));
    plan.key_splits = schedule.key_splits;
    plan.tile_keys = schedule.tile_keys;
    plan.tile_heads = kernels::kSlotRows;
  }

  void enqueue(const KernelId& kernel, const IndexerInputs& inputs, int64_t batches,
               const kernels::IndexerScoresArgs& common, Queue& queue) const override {
    const int tokens = common.rows.tokens.value;
    const Schedule schedule = divide(kernel, inputs, batches, tokens, queue.device());
    const int groups = static_cast<int>(batches) * schedule.token_groups;
    kernels::HopperIndexerArgs args{
        common, groups * schedule.key_splits, tokens % schedule.token_groups,
        // Otherwise neighbouring workgroups share their tokens, whose q then stays in L2.
        Divisor::of(may_end_early(inputs) ? groups : 1), schedule.tile_keys, copy_bytes(inputs.q),
        copy_bytes(inputs.k), schedule.token_groups == 1};
    args.workgroup_tokens = tokens / schedule.token_groups;
    args.token_groups = Divisor::of(schedule.token_groups);
    args.key_splits = Divisor::of(schedule.key_splits);
    queue.launch(schedule.launch, &args);
  }
};

const HopperIndexer kHook(kHopperTarget);

}  // namespace
}  // namespace hipattn::host
