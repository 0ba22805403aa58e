// The tiles of the convolution's GEMM, for every family. Plans and kernels both read them here.
#pragma once

#include "hip/tile/layout.h"
#include "hip/tile/tile_table.h"

namespace hipattn::kernels {

// The GEMM's two operands, as bits of a kernel's variant. The general kernel's variant holds those that it
// gathers element by element. The pipelined kernel's holds those that run along their outer index.
inline constexpr int kRight = 1;
inline constexpr int kLeft = 2;
inline constexpr int kBothSides = kLeft | kRight;

// Two more variants of the pipelined kernel take unaligned pixels as the right operand. One gathers them. The
// other copies small dense images whole, and gives each image kImageColumns columns.
inline constexpr int kGatheredPixels = 4 | kRight;
inline constexpr int kSmallImages = 8 | kRight;
inline constexpr int kImageColumns = 64;

// The pixel in such a column. Lanes that read together then use different banks of LDS.
constexpr int pixel_in_image(int column) { return (column & 7) * 8 + (column >> 3); }

// A kernel's size is the rows of its tile.
inline constexpr int kLargeTile = 128;
inline constexpr int kSmallTile = 64;
inline constexpr int kTinyTile = 32;

// The pipelined kernel can address this many bytes of an operand.
inline constexpr uint32_t kMaxPipelinedSpan = (1U << 31) - kChunkBytes;

struct GemmTiles {
  int columns = 128;
  int depth = 32;  // of one step of the main loop
  int threads = 256;
  int wave_columns = 64;
  int stages = 2;
  int occupancy = 2;        // workgroups on a compute unit
  int epilogue_passes = 1;  // in which a wavefront's rows go through LDS

  // These name the kernel, and the tables leave them out.
  ProductKind kind{};
  int rows = 0;
  int variant = 0;
  bool is_pipelined = false;

  constexpr int extent(int side) const { return side == kLeft ? rows : columns; }
  constexpr int waves_across() const { return columns / wave_columns; }
  constexpr int wave_rows() const { return rows * waves_across() * wave_size(kind.family) / threads; }

  constexpr bool gathers(int side) const {
    return (variant & side) != 0 && (!is_pipelined || variant == kGatheredPixels);
  }
  // Whether it can sum over pixels, for the weight's gradient.
  constexpr bool takes_partials() const { return variant <= kBothSides; }
  // A direct copy goes to LDS without passing through registers.
  constexpr bool copies_directly(int side) const { return kind.reads_across_rows() && !gathers(side); }

  // The pipelined kernel's loads. Along the outer index, short vectors from many lines transpose with the
  // fewest stores, and suit the pixels of 14 x 14 images.
  constexpr int vector_bytes(int side) const {
    const bool is_short = (variant & side) != 0 && (side == kRight || !copies_directly(side));
    return is_short && variant != kSmallImages ? kChunkBytes / 2 : kChunkBytes;
  }

  // Of one operand in one stage.
  constexpr int tile_bytes(int side) const {
    return is_pipelined ? extent(side) * depth * element_bytes(kind.dtype)
                        : kind.padded_bytes(extent(side), depth);
  }
  constexpr int epilogue_pitch() const { return wave_columns + kChunkBytes / element_bytes(kind.dtype); }
  constexpr int epilogue_bytes() const {
    return rows / epilogue_passes * waves_across() * epilogue_pitch() * element_bytes(kind.dtype);
  }
  // The pipelined kernel's epilogue borrows one stage, and the general kernel's borrows them all.
  constexpr int stage_bytes() const {
    return max_of(tile_bytes(kLeft) + tile_bytes(kRight), is_pipelined ? epilogue_bytes() : 0);
  }
  constexpr int lds_bytes() const { return max_of(stages * stage_bytes(), epilogue_bytes()); }
};

inline constexpr Families kCdnaOf64KiB{Family::cdna2, Family::cdna3};

// clang-format off
inline constexpr TileRow<GemmTiles> kPipelinedGemmRows[] = {
    // 32 KiB, so that two workgroups share a compute unit.
    {.families = kCdnaOf64KiB, .up_to_size = kSmallTile, .tiles = {.wave_columns = 32, .epilogue_passes = 2}},
    {.families = kCdnaOf64KiB, .tiles = {.epilogue_passes = 4}},
    {.families = Family::cdna4, .up_to_size = kSmallTile,
     .tiles = {.wave_columns = 32, .occupancy = 4, .epilogue_passes = 2}},
    {.families = kRdna, .up_to_size = kSmallTile, .tiles = {.wave_columns = 32, .occupancy = 3, .epilogue_passes = 2}},
    {.families = kRdna | Family::cdna4, .tiles = {.occupancy = 3, .epilogue_passes = 2}},
    // Timed on an H200, where a third stage, 256 threads and 256 columns were no faster. Gathers are 32 deep,
    // since each element in flight takes a register.
    {.families = Family::nvidia, .up_to_size = kSmallTile, .variants = kGatheredPixels,
     .tiles = {.threads = 128, .occupancy = 4}},
    {.families = Family::nvidia, .variants = kGatheredPixels, .tiles = {.threads = 128, .epilogue_passes = 2}},
    {.families = Family::nvidia, .up_to_size = kSmallTile, .tiles = {.depth = 64, .threads = 128, .occupancy = 3}},
    {.families = Family::nvidia, .tiles = {.depth = 64, .threads = 128, .epilogue_passes = 2}},
};

inline constexpr TileRow<GemmTiles> kGeneralGemmRows[] = {
    // One stage and two passes let two workgroups share 64 KiB.
    {.families = kCdnaOf64KiB, .types = k16Bit, .up_to_size = kSmallTile,
     .tiles = {.wave_columns = 32, .stages = 1, .epilogue_passes = 2}},
    {.families = kCdnaOf64KiB, .types = k16Bit, .tiles = {.stages = 1, .epilogue_passes = 2}},
    {.families = kRdna | Family::cdna4, .types = k16Bit, .up_to_size = kSmallTile, .tiles = {.wave_columns = 32}},
    {.families = kRdna | Family::cdna4, .types = k16Bit, .tiles = {}},
    {.families = kCdnaOf64KiB, .types = DType::f32, .up_to_size = kSmallTile,
     .tiles = {.depth = 16, .wave_columns = 32, .stages = 1, .epilogue_passes = 2}},
    {.families = Family::cdna4, .types = DType::f32, .up_to_size = kSmallTile,
     .tiles = {.depth = 16, .wave_columns = 32}},
    // Twice the wavefronts, because each holds two accumulators (see two_level_accumulator.h).
    {.families = kCdna, .types = DType::f32,
     .tiles = {.depth = 16, .threads = 512, .occupancy = 1, .epilogue_passes = 2}},
    {.families = Family::nvidia, .up_to_size = kSmallTile, .tiles = {.depth = 64, .wave_columns = 32}},
    {.families = Family::nvidia, .variants = 0, .tiles = {.depth = 64}},
    {.families = Family::nvidia, .variants = kRight, .tiles = {.depth = 64, .threads = 128}},
    {.families = Family::nvidia, .variants = kBothSides, .tiles = {}},
};

inline constexpr Families kAmd = kWave64 | kRdna | Family::scalar32;

inline constexpr TileRow<GemmTiles> kScalarGemmRows[] = {
    {.families = kAmd, .up_to_size = kTinyTile, .tiles = {.columns = 64, .threads = 128, .wave_columns = 32}},
    {.families = kAmd, .types = k16Bit, .tiles = {.epilogue_passes = 2}},
    {.families = kAmd, .tiles = {.depth = 16, .epilogue_passes = 2}},
    {.families = Family::nvidia, .up_to_size = kTinyTile,
     .tiles = {.columns = 32, .depth = 64, .threads = 128, .wave_columns = 16, .occupancy = 4}},
    {.families = Family::nvidia, .types = k16Bit, .tiles = {.columns = 64, .threads = 128, .occupancy = 3}},
    {.families = Family::nvidia, .tiles = {.columns = 64, .depth = 16, .threads = 128, .occupancy = 3}},
};
// clang-format on

static_assert(lists_every_family(kPipelinedGemmRows) && lists_every_family(kGeneralGemmRows) &&
              lists_every_family(kScalarGemmRows, KernelPath::scalar));

constexpr GemmTiles gemm_tiles(ProductKind kind, int size, int variant, bool is_pipelined) {
  // No plan chooses such a kernel, so it gets the tile that compiles soonest.
  if (kind.lacks_matrix_units()) {
    return {.columns = 32,
            .depth = 16,
            .threads = 64,
            .wave_columns = 32,
            .stages = 1,
            .occupancy = 1,
            .kind = kind,
            .rows = 32};
  }
  const auto find = [&](const auto& table) {
    return find_tiles(table, kind.family, kind.dtype, size, variant);
  };
  GemmTiles tiles = is_pipelined       ? find(kPipelinedGemmRows)
                    : kind.is_matrix() ? find(kGeneralGemmRows)
                                       : find(kScalarGemmRows);
  tiles.kind = kind;
  tiles.rows = size;
  tiles.variant = variant;
  tiles.is_pipelined = is_pipelined;
  return tiles;
}

}  // namespace hipattn::kernels
