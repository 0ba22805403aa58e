#include "host/conv1x1/dispatch.h"

#include <string_view>

#include "host/common/checks.h"
#include "host/common/tuning.h"
#include "host/conv1x1/hook.h"

namespace hipattn::host {
namespace {

using kernels::ceil_div;
using kernels::GemmTiles;
using kernels::Index;
using kernels::kLeft;
using kernels::kRight;

bool is_pipelined(const KernelId& kernel) { return std::string_view(kernel.body) == kPipelinedGemm.body; }

// The operands that the general kernel can't read in vectors.
int gathers_needed(const Gemm& gemm, const kernels::ProductKind& kind) {
  const int narrowest = kind.reads_across_rows() ? kernels::kChunkBytes / 2 : kernels::kChunkBytes;
  return (gemm.left.vector_bytes() < narrowest ? kLeft : 0) |
         (gemm.right.vector_bytes() < narrowest ? kRight : 0);
}

// The pipelined kernel's variant that reads these operands in vectors, or else gathers the pixels.
std::optional<int> pipelined_variant(const Gemm& gemm, const Device& device) {
  const int variant =
      (gemm.left.minor() == Index::outer ? kLeft : 0) | (gemm.right.minor() == Index::outer ? kRight : 0);
  const GemmTiles tiles{
      .kind = {device.family, KernelPath::matrix, gemm.left.dtype}, .variant = variant, .is_pipelined = true};
  if (gemm.left.vector_bytes() < tiles.vector_bytes(kLeft)) return std::nullopt;
  if (gemm.right.vector_bytes() >= tiles.vector_bytes(kRight)) return variant;
  // A left operand in chunks along the depth makes that a multiple of 8.
  if (variant == kRight && !gemm.writes_partials) return kernels::kGatheredPixels;
  return std::nullopt;
}

// Whether its images fill most of kImageColumns.
bool has_small_images(const Matrix& pixels) {
  constexpr int kFewestPixels = 41;
  const Axis::Dim image = pixels.outer[0], batch = pixels.outer[1];
  return pixels.has_dense_images() && image.size >= kFewestPixels && image.size <= kernels::kImageColumns &&
         batch.size <= kMaxCount / kernels::kImageColumns;
}

bool takes_small_images(const Gemm& gemm) {
  const Matrix out = gemm.out.transposed();
  return gemm.pixel_side == kRight && has_small_images(gemm.right) && has_small_images(out) &&
         gemm.right.outer[0].size == out.outer[0].size;
}

// Whether tiles of half the rows would end sooner, though each of their rows takes a quarter longer.
bool rounds_favour_small_tiles(int64_t large_tiles, int64_t small_tiles, const Device& device) {
  const auto rounds = [&](int64_t tiles) { return ceil_div<int64_t>(tiles, device.compute_units); };
  return 5 * rounds(small_tiles) < 8 * rounds(large_tiles);
}

}  // namespace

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

KernelId choose_gemm_kernel(const Gemm& gemm, const Device& device, KernelPath path) {
  using kernels::kLargeTile, kernels::kSmallTile, kernels::kTinyTile, kernels::kBothSides;
  const DType dtype = gemm.left.dtype;
  const auto general = [&](int size, int variant) { return kGeneralGemm.id(dtype, path, size, variant); };
  const auto tile_count = [&](int size) {
    const int columns = tiles_of(general(size, 0), device).columns;
    return ceil_div<int64_t>(gemm.rows(), size) * ceil_div<int64_t>(gemm.columns(), columns);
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

bool can_read(const KernelId& kernel, const Gemm& gemm, const Device& device) {
  if (!is_pipelined(kernel))
    return (gathers_needed(gemm, tiles_of(kernel, device).kind) & ~kernel.variant) == 0;
  if (!needs_of(gemm, device, kernel.path).are_met_by(kPipelinedGemm)) return false;
  if (kernel.variant != kernels::kSmallImages) return pipelined_variant(gemm, device) == kernel.variant;
  return pipelined_variant(gemm, device) == kernels::kGatheredPixels && takes_small_images(gemm);
}

}  // namespace hipattn::host
