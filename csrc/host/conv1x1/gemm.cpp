#include "host/conv1x1/gemm.h"

#include <algorithm>
#include <limits>
#include <string_view>

#include "host/common/checks.h"
#include "host/common/tuning.h"
#include "host/common/xcds.h"
#include "host/conv1x1/hook.h"

namespace hipattn::host {
namespace {

using kernels::ceil_div;
using kernels::GemmTiles;
using kernels::Index;
using kernels::kLeft;
using kernels::kRight;

int gathers_needed(const Gemm& gemm, const kernels::ProductKind& kind) {
  const int narrowest = kind.reads_across_rows() ? kernels::kChunkBytes / 2 : kernels::kChunkBytes;
  return (gemm.left.piece_bytes() < narrowest ? kLeft : 0) |
         (gemm.right.piece_bytes() < narrowest ? kRight : 0);
}

// Where one image runs along H in memory and the other along W, a tile should cover a patch, not a line.
int64_t pixel_run(const TensorView<4>& a, const TensorView<4>& b) {
  const auto runs_down = [](const TensorView<4>& image) {
    return image.size[2] > 1 && image.stride[2] > 0 && image.stride[2] < image.stride[3] &&
           image.stride[2] < image.stride[1];
  };
  if (runs_down(a) == runs_down(b)) return 1;
  for (const int64_t run : {16, 8, 4}) {
    if (a.size[3] % run == 0) return run;
  }
  return 1;
}

bool is_pipelined(const KernelId& kernel) { return std::string_view(kernel.body) == kPipelinedGemm.body; }

// The pipelined kernel's variant that reads these operands in vectors, or else gathers the pixels.
std::optional<int> pipelined_variant(const Gemm& gemm, const Device& device) {
  const int variant =
      (gemm.left.minor() == Index::outer ? kLeft : 0) | (gemm.right.minor() == Index::outer ? kRight : 0);
  const GemmTiles tiles{
      .kind = {device.family, KernelPath::matrix, gemm.left.dtype}, .variant = variant, .is_pipelined = true};
  if (gemm.left.piece_bytes() < tiles.vector_bytes(kLeft)) return std::nullopt;
  if (gemm.right.piece_bytes() >= tiles.vector_bytes(kRight)) return variant;
  // A left operand in chunks along the depth makes that a multiple of 8.
  if (variant == kRight && !gemm.writes_partials) return kernels::kGatheredPixels;
  return std::nullopt;
}

// Whether `pixels`, a matrix of pixels x channels, holds dense images that fill most of kImageColumns, and in
// which any 8 channels make whole chunks.
bool has_small_images(const Matrix& pixels) {
  constexpr int kFewestPixels = 41;
  const Axis::Digit image = pixels.outer[0], batch = pixels.outer[1], channels = pixels.inner[0];
  const bool is_dense = pixels.outer.digits() <= 2 && image.stride == 1 && channels.stride == image.size;
  const bool is_aligned = reinterpret_cast<uintptr_t>(pixels.data) % kernels::kChunkBytes == 0 &&
                          channels.size % 8 == 0 && batch.stride % 8 == 0;
  return is_dense && is_aligned && image.size >= kFewestPixels && image.size <= kernels::kImageColumns &&
         batch.size <= kMaxCount / kernels::kImageColumns;
}

bool takes_small_images(const Gemm& gemm) {
  const Matrix out = gemm.out.transposed();
  return gemm.pixel_side == kRight && has_small_images(gemm.right) && has_small_images(out) &&
         gemm.right.outer[0].size == out.outer[0].size;
}

// The GEMM as `kernel` sees it. For kSmallImages, each image has kImageColumns columns.
Gemm as_seen_by(const KernelId& kernel, Gemm gemm) {
  if (kernel.variant != kernels::kSmallImages) return gemm;
  for (Axis* pixels : {&gemm.right.outer, &gemm.out.inner}) {
    const Axis::Digit batch = (*pixels)[1];
    *pixels = Axis(kernels::kImageColumns, 1);
    pixels->append(batch.size, batch.stride);
  }
  return gemm;
}

bool can_read(const KernelId& kernel, const Gemm& gemm, const Device& device) {
  if (!is_pipelined(kernel))
    return (gathers_needed(gemm, tiles_of(kernel, device).kind) & ~kernel.variant) == 0;
  if (!needs_of(gemm, device, kernel.path).are_met_by(kPipelinedGemm)) return false;
  if (kernel.variant != kernels::kSmallImages) return pipelined_variant(gemm, device) == kernel.variant;
  return pipelined_variant(gemm, device) == kernels::kGatheredPixels && takes_small_images(gemm);
}

// How many workgroups lie along the rows and along the columns. Where the pipelined kernel has more tiles
// than the device holds at once, its workgroups are persistent: each keeps its filters and takes several
// tiles of pixels.
struct Grid {
  Grid(const Gemm& gemm, const GemmTiles& tiles, const Device& device)
      : rows(ceil_div<int64_t>(gemm.rows(), tiles.rows)),
        // The sums of the rows need a tile even if there are no columns.
        columns(ceil_div<int64_t>(std::max<int64_t>(gemm.columns(), gemm.writes_partials ? 1 : 0),
                                  tiles.columns)) {
    const int64_t resident = int64_t{device.compute_units} * tiles.occupancy;
    if (!tiles.is_pipelined || gemm.writes_partials || workgroups() <= resident) return;
    const int64_t filter_tiles = gemm.pixel_side == kLeft ? columns : rows;
    // Workgroups come in sets that cover the filters, and those must nearly fill the device.
    is_persistent = 8 * (resident % filter_tiles) <= resident;
    if (is_persistent) (gemm.pixel_side == kLeft ? rows : columns) = resident / filter_tiles;
  }
  int64_t workgroups() const { return rows * columns; }

  int64_t rows, columns;
  bool is_persistent = false;
};

// Whether tiles of half the rows would end sooner, though each of their rows takes a quarter longer.
bool rounds_favour_small_tiles(int64_t large_tiles, int64_t small_tiles, const Device& device) {
  const auto rounds = [&](int64_t tiles) { return ceil_div<int64_t>(tiles, device.compute_units); };
  return 5 * rounds(small_tiles) < 8 * rounds(large_tiles);
}

}  // namespace

Gemm gemm_over_channels(const TensorView<4>& in, const Matrix& weight,
                        const std::optional<TensorView<1>>& bias, const TensorView<4>& out) {
  const int64_t run = pixel_run(in, out);
  const Matrix result = pixel_matrix(out, run);
  if (result.minor() == Index::inner) {
    return {pixel_matrix(in, run), weight, result, bias, bias ? Index::inner : Index::neither};
  }
  return {weight, pixel_matrix(in, run), result.transposed(), bias, bias ? Index::outer : Index::neither,
          kRight};
}

Needs needs_of(const Gemm& gemm, const Device& device, KernelPath path) {
  Needs needs;
  needs.add_if(path != KernelPath::matrix, kGemmScalarPath);
  needs.add_if(gemm.left.dtype == DType::f32, kGemmFloat32);
  needs.add_if(gemm.columns() == 0 || gemm.depth() == 0, kEmptyOperands);
  needs.add_if(!gemm.left.lies_within(kernels::kMaxPipelinedSpan) ||
                   !gemm.right.lies_within(kernels::kMaxPipelinedSpan),
               kHugeOperands);
  needs.add_if(!pipelined_variant(gemm, device), kAnyOperandLayout);
  return needs;
}

GemmTiles tiles_of(const KernelId& kernel, const Device& device) {
  if (const auto* hook = hook_for<GemmHook>(kernel)) return hook->tiles(kernel);
  return kernels::gemm_tiles({device.family, kernel.path, kernel.dtype}, kernel.size, kernel.variant,
                             is_pipelined(kernel));
}

// Chooses among the kernels that hip/conv1x1/*.hip list.
KernelId choose_gemm_kernel(const Gemm& gemm, const Device& device, KernelPath path) {
  using kernels::kLargeTile, kernels::kSmallTile, kernels::kTinyTile, kernels::kBothSides;
  const DType dtype = gemm.left.dtype;
  const auto general = [&](int size, int variant) { return kGeneralGemm.id(dtype, path, size, variant); };
  const auto tile_count = [&](int size) {
    return Grid(gemm, {.columns = tiles_of(general(size, 0), device).columns, .rows = size}, device)
        .workgroups();
  };
  const auto leaves_cus_idle = [&](int size) {
    return !gemm.writes_partials && tile_count(size) < device.compute_units;
  };
  const int gathers = gathers_needed(gemm, {device.family, path, dtype});
  if (path != KernelPath::matrix) {
    const bool is_tiny = dtype == DType::f32 && (gemm.rows() <= kTinyTile || leaves_cus_idle(kSmallTile));
    return general(is_tiny ? kTinyTile : kSmallTile, gathers == 0 ? 0 : kBothSides);
  }

  // `tune` times only GEMMs that fill the device with large tiles.
  bool is_small = gemm.rows() <= kSmallTile || leaves_cus_idle(kLargeTile);
  const bool is_tuned = !is_small && !gemm.writes_partials && (gathers & kLeft) == 0;
  const Candidate tuned =
      is_tuned ? tuned_candidate(device, {Tunable::conv1x1, 0, dtype}) : Candidate::standard;
  if (const auto* hook = hook_for<GemmHook>(device); hook != nullptr && tuned == Candidate::standard) {
    if (const std::optional<KernelId> specialized = hook->kernel(gemm, device)) return *specialized;
  }
  is_small = is_small || tuned == Candidate::short_tiles;
  if (tuned == Candidate::alternative || !needs_of(gemm, device, path).are_met_by(kPipelinedGemm)) {
    if ((gathers & kLeft) != 0) return general(kLargeTile, kBothSides);
    return general(is_small && (dtype == DType::f32 || gathers == kRight) ? kSmallTile : kLargeTile, gathers);
  }

  const int variant = pipelined_variant(gemm, device).value_or(0);
  if (variant == kernels::kGatheredPixels) {
    // Whole images beat the small tiles even if half of the device is idle. RDNA's matrix units are too slow
    // to spare their unused columns.
    if (takes_small_images(gemm) && !kernels::kRdna.has(device.family) && gemm.rows() > kSmallTile &&
        tuned != Candidate::short_tiles && 2 * tile_count(kLargeTile) >= device.compute_units) {
      return kPipelinedGemm.id(dtype, path, kLargeTile, kernels::kSmallImages);
    }
  } else if (!gemm.writes_partials) {
    is_small = is_small || rounds_favour_small_tiles(tile_count(kLargeTile), tile_count(kSmallTile), device);
  }
  // Only the gradients of mixed layouts have the variant kLeft, so it has one size.
  return kPipelinedGemm.id(dtype, path, is_small && variant != kLeft ? kSmallTile : kLargeTile, variant);
}

Launch gemm_launch(const Gemm& gemm, const KernelId& kernel, const Device& device, int splits) {
  if (const auto* hook = hook_for<GemmHook>(kernel)) return hook->launch(gemm, kernel, device);
  const GemmTiles tiles = tiles_of(kernel, device);
  const Launch launch{kernel, Grid(as_seen_by(kernel, gemm), tiles, device).workgroups() * splits,
                      tiles.threads, tiles.lds_bytes()};
  require_count("the number of workgroups", launch.workgroups);
  return launch;
}

Launch plan_gemm(const Gemm& gemm, const Device& device, KernelPath path) {
  return gemm_launch(gemm, choose_gemm_kernel(gemm, device, path), device);
}

kernels::GemmArgs tensor_args(const Gemm& gemm) {
  kernels::GemmArgs args{};
  args.left = gemm.left.for_kernel();
  // In place of what does not exist, a loader reads its operand's first element: there must be one.
  args.right = (gemm.columns() > 0 ? gemm.right : gemm.left).for_kernel();
  args.out = gemm.out.for_kernel();
  args.rows = static_cast<int>(gemm.rows());
  args.columns = static_cast<int>(gemm.columns());
  args.depth = static_cast<int>(gemm.depth());
  args.bias_index = gemm.bias_index;
  if (gemm.bias) {
    args.bias = gemm.bias->data;
    args.bias_stride = gemm.bias->stride[0];
  }
  args.row_sum_column = -1;
  return args;
}

void check_gemm_layout(const Gemm& gemm, const Launch& launch, const Device& device, int splits) {
  const auto* hook = hook_for<GemmHook>(launch.kernel);
  require(hook != nullptr
              ? hook->suits(gemm, launch, device)
              : can_read(launch.kernel, gemm, device) &&
                    launch.workgroups == gemm_launch(gemm, launch.kernel, device, splits).workgroups,
          "the plan was made for other strides or alignments");
}

void enqueue_gemm(const Gemm& gemm, const Launch& launch, const Device& device, Queue& queue) {
  if (launch.workgroups == 0) return;
  if (const auto* hook = hook_for<GemmHook>(launch.kernel)) return hook->enqueue(gemm, launch, device, queue);
  const kernels::GemmArgs args = gemm_args(gemm, launch, device);
  queue.launch(launch, &args);
}

kernels::GemmArgs gemm_args(const Gemm& gemm, const Launch& launch, const Device& device, int splits) {
  const GemmTiles tiles = tiles_of(launch.kernel, device);
  const Gemm seen = as_seen_by(launch.kernel, gemm);
  kernels::GemmArgs args = tensor_args(seen);
  // The kernel has its pieces run along the columns. Only a single column can make the rows look minor.
  if (args.out.minor != Index::inner) args.out.piece_bytes = element_bytes(gemm.out.dtype);

  // Workgroups that run together share the tiles of the longer side, which then comes from memory once.
  const Grid grid(seen, tiles, device);
  args.rows_are_fast = args.rows < args.columns;
  args.fast_tiles = kernels::Divisor::of(static_cast<int>(args.rows_are_fast ? grid.rows : grid.columns));
  args.slow_tiles = kernels::Divisor::of(static_cast<int>(args.rows_are_fast ? grid.columns : grid.rows));
  args.xcds = kernels::Divisor::of(xcd_count(device));
  const int64_t round = int64_t{args.fast_tiles.value} * args.xcds.value;
  args.swizzled_workgroups = static_cast<unsigned>(launch.workgroups / round * round);
  if (!grid.is_persistent) {
    args.row_step = std::numeric_limits<int>::max();
  } else if (gemm.pixel_side == kLeft) {
    args.row_step = static_cast<int>(grid.rows) * tiles.rows;
  } else {
    args.column_step = static_cast<int>(grid.columns) * tiles.columns;
  }
  args.split_depth = ceil_div(ceil_div(args.depth, tiles.depth), splits) * tiles.depth;
  return args;
}

}  // namespace hipattn::host
