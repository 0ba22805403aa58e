// Chooses and launches Hopper's attention kernels.
#include <algorithm>
#include <cmath>

#include "hopper/attention/tensor_maps.h"
#include "hopper/attention/tiles.h"
#include "hopper/common/target.h"
#include "host/attention/hook.h"
#include "host/attention/inputs.h"
#include "host/attention/kernels.h"

namespace hipattn::host {
namespace {

constexpr KernelSpec kPersistent{"persistent", "hopper/attention/forward.h", "HopperAttentionForward"};
constexpr KernelSpec kScoreMod{"score-mod", kPersistent.header, kPersistent.body, kUsualScoreMods};
constexpr KernelSpec kCompact{
    "compact", "hopper/attention/compact_forward.h", "HopperCompactForward", {kPagedKv, kSplitKv}};
constexpr KernelSpec kBackward{"backward", "hopper/attention/backward.h", "HopperAttentionBackward",
                               kUsualScoreMods};

bool is_compact(const KernelId& kernel) { return std::string_view(kernel.body) == kCompact.body; }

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

bool fills_large_tiles(const AttentionInputs& inputs, const Device& device, int64_t rows) {
  return fills_tiles(inputs, rows, kernels::kHopperRows, device.compute_units / 2);
}

class HopperAttention final : public Registered<AttentionHook> {
 public:
  using Registered::Registered;

  std::optional<KernelId> forward_kernel(const AttentionParams& params, const Device& device,
                                         int64_t rows) const override {
    const Needs needs = needs_of(params);
    const DType dtype = params.q.dtype;
    const int size = head_size_bucket(params, {32, 64, 128, 192, 256});
    // With few keys of narrow heads, the portable kernel hides the look-up of each tile's flags better.
    const bool repays_look_up = size == 128 || (size == 64 && key_capacity(params) > 512);
    if (needs.any() && needs.are_met_by(kScoreMod) && repays_look_up &&
        fills_large_tiles(params, device, rows))
      return hopper_kernel(kScoreMod, dtype, size, kernels::kModifiesScores);
    if (!needs.are_met_by(kPersistent) || !fills_large_tiles(params, device, rows)) {
      if (size > 128 || !needs.are_met_by(kCompact)) return std::nullopt;
      return hopper_kernel(kCompact, dtype, std::max(size, 64), kernels::kGeneralForward);
    }
    if (size == kernels::kAnyHeadSize) return std::nullopt;
    const int groups = size <= 64 ? groups_for_narrow_heads(params, device, rows) : 2;
    const bool transposes = size <= 128 && (runs_along_rows(params.q, group_size(params)) ||
                                            runs_along_rows(params.k) || runs_along_rows(params.v));
    return hopper_kernel(kPersistent, dtype, size, groups | (transposes ? kernels::kMayTranspose : 0));
  }

  kernels::ForwardTiles forward_tiles(const KernelId& kernel) const override {
    const auto tiles = [&](int rows, int keys, int occupancy) {
      return kernels::ForwardTiles{.waves = rows / 16,
                                   .keys = keys,
                                   .depth = kernel.size,
                                   .values = kernel.size,
                                   .occupancy = occupancy,
                                   .kind = {Family::nvidia, kernel.path, kernel.dtype}};
    };
    if (is_compact(kernel)) {
      return tiles(kernels::kCompactRows, kernels::kCompactKeys,
                   kernels::compact_forward_tiles(kernel.size).occupancy);
    }
    const auto persistent = kernels::hopper_forward_tiles(kernel.size, kernel.variant);
    return tiles(persistent.rows(), persistent.keys, kernels::kHopperSectionFactor);
  }

  Launch forward_launch(const KernelId& kernel, int64_t work_tiles, const Device& device) const override {
    if (is_compact(kernel)) {
      return {kernel, work_tiles, forward_tiles(kernel).threads(),
              kernels::compact_forward_tiles(kernel.size).lds_bytes()};
    }
    const auto tiles = kernels::hopper_forward_tiles(kernel.size, kernel.variant);
    return {kernel, std::min<int64_t>(work_tiles, device.compute_units), tiles.threads(), tiles.lds_bytes()};
  }

  void enqueue_forward(const AttentionParams& params, const Launch& launch, const kernels::ForwardArgs& args,
                       Queue& queue) const override {
    if (is_compact(launch.kernel)) return queue.launch(launch, &args);
    const auto tiles = kernels::hopper_forward_tiles(launch.kernel.size, launch.kernel.variant);
    const auto map = [&](const TensorView<4>& view, int rows, int64_t packed_heads) {
      return (launch.kernel.variant & kernels::kMayTranspose) != 0 && runs_along_rows(view, packed_heads)
                 ? map_for_transposed_tiles(view, tiles.size)
                 : map_for_tiles(view, rows, packed_heads);
    };
    const kernels::HopperForwardArgs mapped{args, map(params.q, tiles.rows(), group_size(params)),
                                            map(params.k, tiles.keys, 1), map(params.v, tiles.keys, 1)};
    queue.launch(launch, &mapped);
  }

  int64_t reusable_kv_bytes() const override { return int64_t{64} << 20; }

  std::optional<KernelId> backward_kernel(const AttentionInputs& inputs, const Device& device, int64_t rows,
                                          int side) const override {
    const int size = head_size_bucket(inputs, {32, 64, 128});
    if ((size != 64 && size != 128) || !needs_of(inputs).are_met_by(kBackward) ||
        !fills_large_tiles(inputs, device, rows))
      return std::nullopt;
    return hopper_kernel(kBackward, inputs.q.dtype, size,
                         needs_of(inputs).any() ? side + kernels::kWithScoreMods : side);
  }

  kernels::BackwardTiles backward_tiles(const KernelId& kernel) const override {
    auto tiles = kernels::backward_tiles({Family::nvidia, kernel.path, kernel.dtype}, kernel.size,
                                         kernels::side_of(kernel.variant));
    tiles.waves = kernels::kHopperRows / tiles.wave_rows;
    tiles.occupancy = kernels::kHopperSectionFactor;
    return tiles;
  }

  Launch backward_launch(const KernelId& kernel, int64_t work_tiles, const Device& device) const override {
    return {kernel, std::min<int64_t>(work_tiles, device.compute_units), kernels::kHopperThreads,
            kernels::hopper_backward_tiles(kernel.size, kernel.variant).lds_bytes()};
  }

  void enqueue_backward(const Launch& launch, const kernels::BackwardArgs& args, const TensorPair& owned,
                        const TensorPair& streamed, Queue& queue) const override {
    const bool owns_keys = kernels::side_of(launch.kernel.variant) == kernels::kKeySide;
    const int streamed_rows =
        kernels::hopper_backward_tiles(launch.kernel.size, launch.kernel.variant).streamed;
    kernels::HopperBackwardArgs mapped{args, {}, {}};
    for (const int which : {0, 1}) {
      mapped.owned[which] =
          map_for_tiles(*owned[which], kernels::kHopperRows, owns_keys ? 1 : args.inputs.group.value);
      mapped.streamed[which] = map_for_tiles(*streamed[which], streamed_rows, 1);
    }
    queue.launch(launch, &mapped);
  }
};

const HopperAttention kHook(kHopperTarget);

}  // namespace
}  // namespace hipattn::host
