#include "hopper/attention/forward_plan.h"

#include <algorithm>
#include <cmath>

#include "hopper/attention/tiles.h"
#include "hopper/common/encode_tensor_map.h"
#include "host/attention/inputs.h"

namespace hipattn::host {
namespace {

constexpr const char* kStayingBody = "HopperAttentionForward";
constexpr const char* kCompactBody = "HopperCompactForward";

bool is_compact(const KernelId& kernel) { return std::string_view(kernel.body) == kCompactBody; }

// Whether a tile's rows, which run through `packed_heads` first, are neighbours in memory.
bool runs_along_rows(const TensorView<4>& view, int64_t packed_heads = 1) {
  return packed_heads == 1 && view.stride[1] == 1 && view.stride[3] != 1;
}

// Those whose rounds of tiles end soonest. Four groups take less time for a row, most of all with short keys,
// and less again for a tile that only one of them has rows of.
int groups_for_narrow_heads(const AttentionParams& params, const Device& device, int64_t rows) {
  const auto rounds = [&](int64_t tiled_rows, int tile_rows) {
    return static_cast<double>(workgroup_count(params, tiled_rows, tile_rows)) / device.compute_units;
  };
  const int tall = kernels::hopper_forward_tiles(64, 4).rows();
  const double tall_rounds = has_short_last_tile(params, rows, tall)
                                 ? std::ceil(rounds(rows - tall, tall)) + 0.6 * rounds(1, tall)
                                 : std::ceil(rounds(rows, tall));
  const double tall_round = key_capacity(params) <= 512 ? 1.6 : 1.8;
  return tall_rounds * tall_round < std::ceil(rounds(rows, kernels::kHopperRows)) ? 4 : 2;
}

}  // namespace

std::optional<KernelId> hopper_forward_kernel(const AttentionParams& params, const Device& device,
                                              KernelPath path, int64_t rows) {
  if (!device.has_wgmma || path != KernelPath::matrix || changes_scores(params)) return std::nullopt;
  const DType dtype = params.q.dtype;
  const int size = head_size_bucket(params, {32, 64, 128, 192, 256});
  if (params.key_splits > 1 || params.block_table || !fills_hopper_tiles(params, device, rows)) {
    if (size > 128) return std::nullopt;
    return KernelId{"hopper/attention/compact_forward.h",
                    kCompactBody,
                    dtype,
                    path,
                    std::max(size, 64),
                    kernels::kGeneralForward};
  }
  if (size == kernels::kAnyHeadSize) return std::nullopt;
  const int groups = size <= 64 ? groups_for_narrow_heads(params, device, rows) : 2;
  const bool transposes = size <= 128 && (runs_along_rows(params.q, group_size(params)) ||
                                          runs_along_rows(params.k) || runs_along_rows(params.v));
  return KernelId{"hopper/attention/forward.h",
                  kStayingBody,
                  dtype,
                  path,
                  size,
                  groups | (transposes ? kernels::kMayTranspose : 0)};
}

bool is_hopper_forward(const KernelId& kernel) {
  return is_compact(kernel) || std::string_view(kernel.body) == kStayingBody;
}

kernels::ForwardTiles tiles_of_hopper_forward(const KernelId& kernel) {
  const auto tiles = [&](int rows, int keys, int blocks_per_unit) {
    return kernels::ForwardTiles{{Family::nvidia, kernel.path, kernel.dtype},
                                 rows / 16,
                                 16,
                                 keys,
                                 kernel.size,
                                 kernel.size,
                                 blocks_per_unit};
  };
  if (!is_compact(kernel)) {
    const auto staying = kernels::hopper_forward_tiles(kernel.size, kernel.variant);
    return tiles(staying.rows(), staying.keys, kernels::kHopperSectionFactor);
  }
  const auto compact = kernels::compact_forward_tiles(kernel.size);
  return tiles(kernels::kCompactRows, kernels::kCompactKeys, compact.blocks_per_unit);
}

Launch hopper_forward_launch(const KernelId& kernel, int64_t tiles, const Device& device) {
  if (is_compact(kernel)) {
    return {kernel, tiles, tiles_of_hopper_forward(kernel).threads(),
            kernels::compact_forward_tiles(kernel.size).lds_bytes()};
  }
  const auto staying = kernels::hopper_forward_tiles(kernel.size, kernel.variant);
  return {kernel, std::min<int64_t>(tiles, device.compute_units), staying.threads(), staying.lds_bytes()};
}

void enqueue_hopper_forward(const AttentionParams& params, const Launch& launch,
                            const kernels::ForwardArgs& args, Queue& queue) {
  if (is_compact(launch.kernel)) return queue.launch(launch, &args);
  const auto tiles = kernels::hopper_forward_tiles(launch.kernel.size, launch.kernel.variant);
  const auto map = [&](const TensorView<4>& view, int rows, int64_t packed_heads) {
    return (launch.kernel.variant & kernels::kMayTranspose) != 0 && runs_along_rows(view, packed_heads)
               ? map_for_transposed_tiles(view, tiles.size, queue)
               : map_for_tiles(view, rows, packed_heads, queue);
  };
  const kernels::HopperForwardArgs mapped{args, map(params.q, tiles.rows(), group_size(params)),
                                          map(params.k, tiles.keys, 1), map(params.v, tiles.keys, 1)};
  queue.launch(launch, &mapped);
}

}  // namespace hipattn::host
