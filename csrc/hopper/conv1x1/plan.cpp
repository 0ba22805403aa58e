// Plans and launches Hopper's kernel for the convolution's product.
#include <algorithm>

#include "hopper/common/target.h"
#include "hopper/conv1x1/tiles.h"
#include "host/common/checks.h"
#include "host/conv1x1/hook.h"

namespace hipattn::host {
namespace {

using kernels::ceil_div;
using kernels::Index;
using kernels::kChunkBytes;
using kernels::kExtraFilters;
using kernels::kGemmStepDepth;
using kernels::kGroupPixels;
using kernels::kLeft;
using kernels::kWholeImages;

constexpr KernelSpec kGemm{"persistent", "hopper/conv1x1/gemm.h", "HopperConv1x1"};
constexpr int kMostLds = 227 << 10;
constexpr int kLdsBesideL1 = 195 << 10;

// The kernel's rows are always the pixels.
Gemm pixels_first(const Gemm& gemm) {
  if (gemm.pixel_side == kLeft) return gemm;
  return {gemm.right, gemm.left, gemm.out.transposed(), gemm.bias};
}

bool needs_gathering(const Matrix& matrix) { return matrix.vector_bytes() < kChunkBytes / 2; }

// As images.h needs.
bool has_small_images(const Matrix& matrix) {
  constexpr int64_t kMostImageStride = int64_t{1} << 24;
  return matrix.has_dense_images() && matrix.outer.rank() == 2 && matrix.outer[0].size <= kGroupPixels &&
         matrix.outer[1].stride <= kMostImageStride;
}

// Which calls the kernel takes depends on its variant, so this says it and kGemm lists no features.
bool can_run(const Gemm& gemm, int variant) {
  if (needs_gathering(gemm.right) || !gemm.right.has_even_lines()) return false;
  if (variant == kWholeImages) {
    return has_small_images(gemm.left) && has_small_images(gemm.out) &&
           gemm.left.outer[0].size == gemm.out.outer[0].size;
  }
  if (!gemm.out.has_even_lines() && gemm.out.vector_bytes() < kChunkBytes) return false;
  if (variant == 0) return !needs_gathering(gemm.left);
  return gemm.left.minor() == Index::outer && gemm.left.has_even_lines() && gemm.depth() % 8 == 0;
}

int group_pixels(const Gemm& gemm, int variant) {
  const int64_t image = variant == kWholeImages ? gemm.left.outer[0].size : 1;
  return static_cast<int>(kGroupPixels / image * image);
}

struct Grid {
  Grid(const Gemm& gemm, int width, int variant, const Device& device)
      : pixel_tiles(ceil_div<int64_t>(gemm.rows(), 2 * group_pixels(gemm, variant))),
        filter_tiles(ceil_div<int64_t>(gemm.columns(), width)) {
    const int64_t last_filters = gemm.columns() - (filter_tiles - 1) * width;
    has_extra = filter_tiles > 1 && last_filters <= kExtraFilters && gemm.right.minor() == Index::inner;
    filter_tiles -= has_extra;
    widest = width + (has_extra ? kExtraFilters : 0);
    rounds = ceil_div<int64_t>(tiles(), device.compute_units);
    workgroups = std::min<int64_t>(tiles(), device.compute_units);
    // A workgroup can keep its weights if it meets the same filters in every round.
    const int64_t even_workgroups = workgroups / filter_tiles * filter_tiles;
    repeats_filters = rounds > 1 && even_workgroups * rounds >= tiles();
    if (repeats_filters) workgroups = even_workgroups;
  }
  int64_t tiles() const { return pixel_tiles * filter_tiles; }

  int64_t pixel_tiles, filter_tiles, rounds, workgroups;
  int widest;
  bool has_extra, repeats_filters;
};

struct LdsLayout {
  kernels::HopperGemmPlan plan;
  int bytes;
};

LdsLayout lay_out(const Gemm& gemm, const Grid& grid, bool keeps_weights, bool stores_rows, int budget) {
  kernels::HopperGemmPlan plan{};
  plan.keeps_weights = keeps_weights;
  plan.weight_slot_bytes = 2 * grid.widest * kGemmStepDepth;
  plan.output_row_bytes = stores_rows ? 2 * grid.widest + kChunkBytes : 0;
  const int output_bytes =
      stores_rows ? kernels::kGemmPixels * plan.output_row_bytes : 2 * kernels::kPartBytes;
  const int64_t kept_bytes =
      keeps_weights ? ceil_div<int64_t>(gemm.depth(), kGemmStepDepth) * plan.weight_slot_bytes : 0;
  const int stage_bytes = kernels::kPixelSlotBytes + (keeps_weights ? 0 : plan.weight_slot_bytes);
  const int64_t room = budget - kernels::kGemmSlotsOffset - kept_bytes - output_bytes;
  if (room < 0) return {};
  plan.stages = std::min(static_cast<int>(room) / stage_bytes, kernels::kMostGemmStages);
  plan.output_offset = kernels::kGemmSlotsOffset + plan.stages * stage_bytes + static_cast<int>(kept_bytes);
  return {plan, plan.output_offset + output_bytes};
}

// Whether it runs in chunks, and every other line starts inside a sector.
bool splits_sectors(const Matrix& matrix) {
  return matrix.vector_bytes() == kChunkBytes && 2 * matrix.lines()[0].stride % kernels::kSectorBytes != 0;
}

bool has_misaligned_rows(const Matrix& matrix) {
  return matrix.minor() == Index::inner && splits_sectors(matrix);
}

// Kept weights and bulk stores both take room from the stages. Only misaligned rows gain from leaving in
// bulk.
LdsLayout choose_layout(const Gemm& gemm, const Grid& grid, int variant, int budget) {
  if (grid.repeats_filters) {
    for (const bool stores_rows : {variant == 0 && has_misaligned_rows(gemm.out), false}) {
      const LdsLayout layout = lay_out(gemm, grid, true, stores_rows, budget);
      if (layout.plan.stages >= kernels::kAmpleGemmStages) return layout;
    }
  }
  return lay_out(gemm, grid, false, false, budget);
}

// Loads of less than a chunk must pass through L1, which gets what LDS leaves. Split sectors should, but gain
// less from that than from kept weights.
int lds_bytes(const Gemm& gemm, const Grid& grid, int variant) {
  const LdsLayout small = choose_layout(gemm, grid, variant, kLdsBesideL1);
  if (variant != kWholeImages && gemm.left.vector_bytes() < kChunkBytes) return small.bytes;
  const LdsLayout large = choose_layout(gemm, grid, variant, kMostLds);
  const bool wants_l1 = has_misaligned_rows(gemm.left) || splits_sectors(gemm.right);
  return wants_l1 && (small.plan.keeps_weights || !large.plan.keeps_weights) ? small.bytes : large.bytes;
}

// A step leaves part of a misaligned row's cache line to the next. Once the tensors overflow L2, a line that
// is marked to go first is gone by then.
bool should_evict_pixels_first(const Gemm& gemm, const Grid& grid) {
  constexpr int64_t kL2Elements = int64_t{25} << 20;
  const bool overflows_l2 = gemm.rows() * (gemm.depth() + gemm.columns()) > kL2Elements;
  return grid.filter_tiles == 1 && !(has_misaligned_rows(gemm.left) && overflows_l2);
}

class HopperGemm final : public Registered<GemmHook> {
 public:
  using Registered::Registered;

  std::optional<KernelId> kernel(const Gemm& given, const Device& device) const override {
    if (given.writes_partials || given.rows() == 0 || given.columns() == 0) return std::nullopt;
    const Gemm gemm = pixels_first(given);
    const int variant = !needs_gathering(gemm.left) ? 0 : can_run(gemm, kWholeImages) ? kWholeImages : kLeft;
    if (!can_run(gemm, variant)) return std::nullopt;

    // The width whose rounds of tiles end soonest. A tile also pays for its pixels, whatever its width.
    const auto cost = [&](int width) {
      const Grid grid(gemm, width, variant, device);
      return grid.rounds * (grid.widest + (variant == kLeft ? 192 : 64));
    };
    const int width = std::min({64, 128, 192, 256}, [&](int a, int b) { return cost(a) < cost(b); });
    return hopper_kernel(kGemm, gemm.left.dtype, width, variant);
  }

  kernels::GemmTiles tiles(const KernelId& kernel) const override {
    return {.columns = kernel.size,
            .depth = kGemmStepDepth,
            .rows = kernels::kGemmPixels,
            .variant = kernel.variant};
  }

  Launch launch(const Gemm& given, const KernelId& kernel, const Device& device) const override {
    const Gemm gemm = pixels_first(given);
    const Grid grid(gemm, kernel.size, kernel.variant, device);
    require_count("the number of tiles", grid.tiles());
    return {kernel, grid.workgroups, kernels::kHopperGemmThreads, lds_bytes(gemm, grid, kernel.variant)};
  }

  bool suits(const Gemm& given, const Launch& launch, const Device& device) const override {
    const Gemm gemm = pixels_first(given);
    const int variant = launch.kernel.variant;
    if (!can_run(gemm, variant)) return false;
    const Grid grid(gemm, launch.kernel.size, variant, device);
    return launch.workgroups == grid.workgroups &&
           choose_layout(gemm, grid, variant, launch.lds_bytes).plan.stages >= 2;
  }

  void enqueue(const Gemm& given, const Launch& launch, const Device& device, Queue& queue) const override {
    const Gemm gemm = pixels_first(given);
    const int variant = launch.kernel.variant;
    const Grid grid(gemm, launch.kernel.size, variant, device);
    kernels::HopperGemmArgs args{tensor_args(gemm),
                                 choose_layout(gemm, grid, variant, launch.lds_bytes).plan};
    args.plan.group_pixels = group_pixels(gemm, variant);
    args.plan.evicts_pixels_first = should_evict_pixels_first(gemm, grid);
    args.plan.has_room_in_l1 = launch.lds_bytes <= kLdsBesideL1;

    // Workgroups that run together share the tiles of the longer side, which then comes from memory once.
    args.rows_are_fast = args.rows < args.columns && !args.plan.keeps_weights;
    args.fast_tiles =
        kernels::Divisor::of(static_cast<int>(args.rows_are_fast ? grid.pixel_tiles : grid.filter_tiles));
    args.slow_tiles =
        kernels::Divisor::of(static_cast<int>(args.rows_are_fast ? grid.filter_tiles : grid.pixel_tiles));
    queue.launch(launch, &args);
  }
};

const HopperGemm kHook(kHopperTarget);

}  // namespace
}  // namespace hipattn::host
