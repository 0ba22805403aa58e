#include "host/conv1x1/gemm.h"

#include <algorithm>
#include <limits>

#include "host/common/checks.h"
#include "host/common/xcds.h"
#include "host/conv1x1/dispatch.h"
#include "host/conv1x1/hook.h"

namespace hipattn::host {
namespace {

using kernels::ceil_div;
using kernels::GemmTiles;
using kernels::Index;
using kernels::kLeft;

// Where one image runs along H in memory and the other along W, a tile should cover a patch, not a line.
int64_t strip_width(const TensorView<4>& a, const TensorView<4>& b) {
  const auto runs_down = [](const TensorView<4>& image) {
    return image.size[2] > 1 && image.stride[2] > 0 && image.stride[2] < image.stride[3] &&
           image.stride[2] < image.stride[1];
  };
  if (runs_down(a) == runs_down(b)) return 1;
  for (const int64_t strip : {16, 8, 4}) {
    if (a.size[3] % strip == 0) return strip;
  }
  return 1;
}

// The GEMM as `kernel` sees it. For kSmallImages, each image has kImageColumns columns.
Gemm as_seen_by(const KernelId& kernel, Gemm gemm) {
  if (kernel.variant != kernels::kSmallImages) return gemm;
  for (Axis* pixels : {&gemm.right.outer, &gemm.out.inner}) {
    const Axis::Dim batch = (*pixels)[1];
    *pixels = Axis(kernels::kImageColumns, 1);
    pixels->append(batch.size, batch.stride);
  }
  return gemm;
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

}  // namespace

Gemm gemm_over_channels(const TensorView<4>& in, const Matrix& weight,
                        const std::optional<TensorView<1>>& bias, const TensorView<4>& out) {
  const int64_t strip = strip_width(in, out);
  const Matrix result = pixel_matrix(out, strip);
  if (result.minor() == Index::inner) return {pixel_matrix(in, strip), weight, result, bias};
  return {weight, pixel_matrix(in, strip), result.transposed(), bias, kernels::kRight};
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
  args.bias_index = !gemm.bias ? Index::neither : gemm.pixel_side == kLeft ? Index::inner : Index::outer;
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
  // The kernel has its vectors run along the columns. Only a single column can make the rows look minor.
  if (args.out.minor != Index::inner) args.out.vector_bytes = element_bytes(gemm.out.dtype);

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
