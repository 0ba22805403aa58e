#include "host/conv1x1/gemm.h"

#include <algorithm>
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

int gathers_needed(const Gemm& gemm, const kernels::ProductKind& kind) {
  const int narrowest = kind.reads_across_rows() ? kernels::kChunkBytes / 2 : kernels::kChunkBytes;
  return (gemm.left.piece_bytes() < narrowest ? kernels::kLeft : 0) |
         (gemm.right.piece_bytes() < narrowest ? kernels::kRight : 0);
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

constexpr const char* kPipelinedBody = "PipelinedConv1x1";

bool is_pipelined(const KernelId& kernel) { return std::string_view(kernel.body) == kPipelinedBody; }

// The pipelined kernel with tiles of `size` rows, if one suits the operands.
std::optional<KernelId> pipelined_kernel(const Gemm& gemm, const Device& device, int size) {
  const DType dtype = gemm.left.dtype;
  if (dtype == DType::f32 || gemm.columns() == 0 || gemm.depth() == 0) return std::nullopt;
  const int variant = (gemm.left.minor() == Index::outer ? kernels::kLeft : 0) |
                      (gemm.right.minor() == Index::outer ? kernels::kRight : 0);
  const KernelId kernel{
      "hip/conv1x1/pipelined_gemm.h", kPipelinedBody, dtype, KernelPath::matrix, size, variant};
  const GemmTiles tiles = tiles_of(kernel, device);
  const auto suits = [&](const Matrix& operand, int side) {
    return operand.piece_bytes() >= tiles.aligned_piece_bytes(side) &&
           operand.lies_within(kernels::kMaxAlignedSpan);
  };
  // Only gradients of mixed layouts have this variant.
  const bool is_built = size == kernels::kLargeTile || variant != kernels::kLeft;
  if (!is_built || !suits(gemm.left, kernels::kLeft) || !suits(gemm.right, kernels::kRight))
    return std::nullopt;
  return kernel;
}

bool can_read(const KernelId& kernel, const Gemm& gemm, const Device& device) {
  if (!is_pipelined(kernel))
    return (gathers_needed(gemm, tiles_of(kernel, device).kind) & ~kernel.variant) == 0;
  const std::optional<KernelId> suited = pipelined_kernel(gemm, device, kernel.size);
  return suited && suited->variant == kernel.variant;
}

// `tune` times only products that fill the device with large tiles.
Candidate tuned_for(const Gemm& gemm, bool leaves_units_idle, const Device& device) {
  const kernels::ProductKind kind{device.family, KernelPath::matrix, gemm.left.dtype};
  const bool gathers_left = (gathers_needed(gemm, kind) & kernels::kLeft) != 0;
  if (gemm.writes_partials || gathers_left || gemm.rows() <= kernels::kSmallTile || leaves_units_idle) {
    return Candidate::standard;
  }
  return tuned_candidate(device, {Tunable::conv1x1, 0, kind.dtype});
}

}  // namespace

Gemm gemm_over_channels(const TensorView<4>& in, const Matrix& weight,
                        const std::optional<TensorView<1>>& bias, const TensorView<4>& out) {
  const int64_t run = pixel_run(in, out);
  const Matrix result = pixel_matrix(out, run);
  if (result.minor() == Index::inner) {
    return {pixel_matrix(in, run), weight, result, bias, bias ? Index::inner : Index::neither};
  }
  return {
      weight,         pixel_matrix(in, run), result.transposed(), bias, bias ? Index::outer : Index::neither,
      kernels::kRight};
}

GemmTiles tiles_of(const KernelId& kernel, const Device& device) {
  if (const auto* hook = hook_for<GemmHook>(kernel)) return hook->tiles(kernel);
  const kernels::ProductKind kind{device.family, kernel.path, kernel.dtype};
  if (is_pipelined(kernel)) return kernels::pipelined_gemm_tiles(kind, kernel.size, kernel.variant);
  return kernels::gemm_tiles(kind, kernel.size, kernel.variant);
}

int64_t tile_count(const Gemm& gemm, const GemmTiles& tiles) {
  const int64_t columns = std::max<int64_t>(gemm.columns(), gemm.writes_partials ? 1 : 0);
  return ceil_div<int64_t>(gemm.rows(), tiles.rows) * ceil_div<int64_t>(columns, tiles.columns);
}

// Chooses among the kernels that hip/conv1x1/*.hip list.
KernelId choose_gemm_kernel(const Gemm& gemm, const Device& device, KernelPath path) {
  const DType dtype = gemm.left.dtype;
  const int gathers = gathers_needed(gemm, {device.family, path, dtype});
  KernelId kernel{"hip/conv1x1/gemm.h", "Conv1x1", dtype, path, kernels::kLargeTile, gathers};
  const auto leaves_units_idle = [&] {
    return !gemm.writes_partials && tile_count(gemm, tiles_of(kernel, device)) < device.compute_units;
  };
  if (path != KernelPath::matrix) {
    kernel.variant = gathers == 0 ? 0 : kernels::kBothSides;
    kernel.size = kernels::kSmallTile;
    if (dtype == DType::f32 && (gemm.rows() <= kernels::kTinyTile || leaves_units_idle())) {
      kernel.size = kernels::kTinyTile;
    }
    return kernel;
  }
  const Candidate tuned = tuned_for(gemm, leaves_units_idle(), device);
  if (const auto* hook = hook_for<GemmHook>(device); hook != nullptr && tuned == Candidate::standard) {
    if (const std::optional<KernelId> specialized = hook->kernel(gemm, device)) return *specialized;
  }
  if (tuned == Candidate::short_tiles || gemm.rows() <= kernels::kSmallTile || leaves_units_idle()) {
    kernel.size = kernels::kSmallTile;
  }
  if (tuned != Candidate::alternative) {
    if (const std::optional<KernelId> pipelined = pipelined_kernel(gemm, device, kernel.size))
      return *pipelined;
  }
  if ((gathers & kernels::kLeft) != 0) {
    kernel.size = kernels::kLargeTile;
    kernel.variant = kernels::kBothSides;
  }
  return kernel;
}

Launch gemm_launch(const Gemm& gemm, const KernelId& kernel, const Device& device, int splits) {
  if (const auto* hook = hook_for<GemmHook>(kernel)) return hook->launch(gemm, kernel, device);
  const GemmTiles tiles = tiles_of(kernel, device);
  const Launch launch{kernel, tile_count(gemm, tiles) * splits, tiles.threads, tiles.lds_bytes()};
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
              : launch.workgroups == gemm_launch(gemm, launch.kernel, device, splits).workgroups &&
                    can_read(launch.kernel, gemm, device),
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
  kernels::GemmArgs args = tensor_args(gemm);
  // The kernel has its pieces run along the columns. Only a single column can make the rows look minor.
  if (args.out.minor != Index::inner) args.out.piece_bytes = element_bytes(gemm.out.dtype);

  // Blocks that run together share the tiles of the longer side, which then comes from memory once.
  const int row_tiles = ceil_div(args.rows, tiles.rows);
  const int column_tiles = std::max(ceil_div(args.columns, tiles.columns), 1);
  args.rows_are_fast = args.rows < args.columns;
  args.fast_tiles = kernels::Divisor::of(args.rows_are_fast ? row_tiles : column_tiles);
  args.slow_tiles = kernels::Divisor::of(args.rows_are_fast ? column_tiles : row_tiles);
  args.dies = kernels::Divisor::of(xcd_count(device));
  const int64_t round = int64_t{args.fast_tiles.value} * args.dies.value;
  args.blocks_in_rounds = static_cast<unsigned>(launch.workgroups / round * round);
  args.split_depth = ceil_div(ceil_div(args.depth, tiles.depth), splits) * tiles.depth;
  return args;
}

}  // namespace hipattn::host
