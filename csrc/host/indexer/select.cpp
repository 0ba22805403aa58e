#include "host/indexer/select.h"

#include <algorithm>

#include "hip/indexer/select_layout.h"
#include "host/indexer/inputs.h"

namespace hipattn::host {
namespace {

using detail::RowSharing;
using kernels::ceil_div;
using kernels::Divisor;

constexpr int64_t kWordBytes = 4;  // of a score, and of a key

// The most keys in a row after `level` launches.
int64_t keys_at(const IndexerTopkParams& params, RowSharing sharing, int level) {
  auto keys = static_cast<int>(key_count(params));
  for (; level > 0; --level)
    keys = kernels::kept_by_parts(keys, Divisor::of(sharing.part_keys), static_cast<int>(params.out.size[2]));
  return keys;
}

// Whole 16-byte vectors, so that what follows is aligned.
int64_t padded(int64_t words) {
  constexpr int64_t kVector = kernels::kChunkBytes / kWordBytes;
  return ceil_div(words, kVector) * kVector;
}

int64_t parts_at(const IndexerTopkParams& params, RowSharing sharing, int level) {
  return level == sharing.levels ? 1 : ceil_div<int64_t>(keys_at(params, sharing, level), sharing.part_keys);
}

// In keys that a compute unit passes over. A workgroup's work on LDS alone counts as one more step.
int64_t cost_of(const IndexerTopkParams& params, RowSharing sharing, int64_t rows, const Device& device) {
  int64_t cost = 0;
  for (int level = 0; level <= sharing.levels; ++level) {
    const int64_t keys = level < sharing.levels ? sharing.part_keys : keys_at(params, sharing, level);
    const auto rounds = ceil_div<int64_t>(rows * parts_at(params, sharing, level), device.compute_units);
    cost += rounds * (ceil_div<int64_t>(keys, kernels::kSelectStepKeys) + 1) * kernels::kSelectStepKeys;
  }
  return cost;
}

Launch launch_at(const IndexerTopkParams& params, RowSharing sharing, int64_t rows, int level) {
  // Started beside the scores' last workgroups, the first launch's would crowd the few units that are free.
  return {{"hip/indexer/select.h", "IndexerSelect"},
          rows * parts_at(params, sharing, level),
          kernels::kSelectThreads,
          sizeof(kernels::SelectLds),
          /*starts_early=*/level > 0};
}

}  // namespace

// A part keeps `topk` keys however short it is, so more parts leave more for the next launch.
RowSharing plan_row_sharing(const IndexerTopkParams& params, int64_t rows, const Device& device) {
  RowSharing best;
  if (rows >= device.compute_units) return best;
  const auto fits = [&](RowSharing sharing) {
    return select_workspace_bytes(params, sharing, 1) <= params.workspace_limit;
  };
  const bool has_limit = fits({});
  int64_t least_cost = cost_of(params, best, rows, device);
  for (int64_t part_keys = kernels::kSelectStepKeys; part_keys < key_count(params); part_keys *= 2) {
    if (part_keys < 2 * params.out.size[2]) continue;
    RowSharing sharing{0, static_cast<int>(part_keys)};
    while (keys_at(params, sharing, sharing.levels) > part_keys) {
      ++sharing.levels;
      const int64_t cost = cost_of(params, sharing, rows, device);
      const bool is_better = cost < least_cost || (cost == least_cost && sharing.levels < best.levels);
      if (!is_better || (has_limit && !fits(sharing))) continue;
      best = sharing;
      least_cost = cost;
    }
  }
  return best;
}

int64_t select_workspace_bytes(const IndexerTopkParams& params, RowSharing sharing, int64_t rows) {
  int64_t words = sharing.levels == 0 ? key_count(params) : padded(key_count(params));
  for (int level = 1; level <= sharing.levels; ++level) words += 2 * padded(keys_at(params, sharing, level));
  return rows * words * kWordBytes;
}

std::vector<Launch> select_launches(const IndexerTopkParams& params, RowSharing sharing, int64_t rows) {
  std::vector<Launch> launches;
  for (int level = 0; level <= sharing.levels; ++level)
    launches.push_back(launch_at(params, sharing, rows, level));
  return launches;
}

void launch_select(const IndexerTopkParams& params, RowSharing sharing,
                   const kernels::IndexerScoresArgs& scores, int64_t rows, void* workspace, Queue& queue) {
  kernels::IndexerSelectArgs args{};
  args.source = {static_cast<float*>(workspace), nullptr, scores.out_keys};
  args.visibility = scores.visibility;
  args.rows = scores.rows;
  args.topk = static_cast<int>(params.out.size[2]);
  args.part_keys = Divisor::of(std::max(sharing.part_keys, 1));
  args.out = static_cast<int32_t*>(params.out.data);
  args.out_batch_stride = params.out.stride[0];
  args.out_token_stride = params.out.stride[1];
  args.sorts = params.sorted;
  int64_t used = rows * padded(scores.out_keys);
  for (; args.level <= sharing.levels; ++args.level) {
    args.parts = Divisor::of(static_cast<int>(parts_at(params, sharing, args.level)));
    args.kept = {};
    if (args.level < sharing.levels) {
      const int64_t stride = padded(keys_at(params, sharing, args.level + 1));
      args.kept = {static_cast<float*>(workspace) + used,
                   static_cast<int32_t*>(workspace) + used + rows * stride, stride};
      used += 2 * rows * stride;
    }
    queue.launch(launch_at(params, sharing, rows, args.level), &args);
    args.source = args.kept;
  }
}

}  // namespace hipattn::host
