// The tiles of backward's pipeline for each family. The host plans from the same table that the device
// compiles.
#pragma once

#include "hip/attention/backward_tiles.h"

namespace hipattn::kernels {

// See NarrowTransposedTile.
constexpr bool has_narrow_copies(Family family) { return family == Family::cdna2 || family == Family::cdna3; }
// Tiles then go straight to LDS, where one copy serves sums over either index.
constexpr bool streams_directly(Family family) { return family == Family::nvidia || family == Family::cdna4; }

// Masks, biases, softcap and dropout. Narrower heads have kernels of their own for them: see kWithScoreMods.
// gfx950's widest dQ has no VGPRs for them.
constexpr bool edge_tiles_take_score_mods(Family family, int size, int side) {
  const bool would_spill = family == Family::cdna4 && size > 256 && side == kQuerySide;
  return size > 128 && !would_spill;
}

inline constexpr int kStreamedTermsBytes = 20;  // for each query: see StreamedTerms

struct BackwardPipelineTiles {
  int waves = 8, wave_rows = 16;
  bool is_paired = false;  // two wavefronts share their rows and divide the products
  int streamed = 32;       // keys or queries at a time
  int width = kAnySize;    // columns of the gradients that one workgroup covers. It is cut to the head size.
  int occupancy = 1;       // workgroups on a compute unit
  int reads_ahead = 1;     // fragments on their way from LDS while one is multiplied
  bool has_one_barrier = false;  // in a pair's step, which takes a third buffer, and a second for P

  ProductKind kind{};
  int side = kQuerySide;
  int variant = 0;
  int depth = 0;  // columns of a streamed tile. Products skip those past the kernel's size.

  constexpr int row_groups() const { return is_paired ? waves / 2 : waves; }
  constexpr int rows() const { return row_groups() * wave_rows; }
  constexpr int threads() const { return waves * wave_size(kind.family); }

  // Of one buffer of a streamed tile. Only the key side sums over the rows of its second, dO.
  constexpr int buffer_bytes(bool sums_over_rows) const {
    if (kind.family == Family::cdna4) return streamed * depth * element_bytes(kind.dtype);
    const int row_major = kind.padded_bytes(streamed, depth);
    if (!sums_over_rows || streams_directly(kind.family)) return row_major;
    return row_major + (has_narrow_copies(kind.family) ? kind.unpadded_bytes(width, streamed)
                                                       : kind.padded_bytes(width, streamed));
  }
  constexpr int weights_bytes() const { return is_paired ? rows() * streamed * int{sizeof(float)} : 0; }
  // A second buffer saves the barrier in the middle of a step, which paired wavefronts need anyway.
  constexpr int buffers() const {
    if (streams_directly(kind.family)) return has_one_barrier ? 3 : 2;
    const int bytes =
        2 * (buffer_bytes(true) + buffer_bytes(side == kKeySide) + terms_bytes()) + mask_tiles_bytes();
    return !is_paired && bytes * occupancy <= lds_limit(kind.family) ? 2 : 1;
  }

  // Offsets in LDS, after the first streamed tile.
  constexpr int second_streamed() const { return buffers() * buffer_bytes(true); }
  constexpr int shared_weights() const {
    return second_streamed() + buffers() * buffer_bytes(side == kKeySide);
  }
  constexpr int row_terms() const { return shared_weights() + (has_one_barrier ? 2 : 1) * weights_bytes(); }
  constexpr int terms_bytes() const { return side == kKeySide ? streamed * kStreamedTermsBytes : 0; }
  constexpr int mask_tiles() const { return row_terms() + max_of(2, buffers()) * terms_bytes(); }
  constexpr int main_loop_bytes() const { return mask_tiles() + mask_tiles_bytes(); }
  constexpr int mask_tiles_bytes() const {
    if (!has_score_mods(variant)) return 0;
    return side == kKeySide ? row_groups() * streamed * mask_tile_pitch(kind.family, wave_rows, true)
                            : rows() * mask_tile_pitch(kind.family, streamed, false);
  }
  // Where the owned tiles reach their VGPRs through LDS, they do so first, and together if both fit.
  constexpr int owned_at_once() const {
    return 2 * kind.resident_bytes(rows(), depth) <= lds_limit(kind.family) ? 2 : 1;
  }
  // If there is room, they get LDS of their own, and load beside the first streamed tiles.
  constexpr int owned_tiles() const {
    const bool fit = main_loop_bytes() + 2 * kind.resident_bytes(rows(), depth) <= lds_limit(kind.family);
    return fit ? main_loop_bytes() : 0;
  }
  constexpr int lds_bytes() const {
    return max_of(main_loop_bytes(), owned_tiles() + owned_at_once() * kind.resident_bytes(rows(), depth));
  }
};

// The widest heads outgrow RDNA's VGPRs, and the LDS of CDNA before gfx950.
constexpr bool has_backward_pipeline(ProductKind kind, int size) {
  if (!kind.is_matrix() || kind.dtype == DType::f32 || size < 64) return false;
  return size <= 256 || streams_directly(kind.family);
}

// For the sizes 64, 96, 128, 256 and 512. Wide heads leave few VGPRs for reading ahead.
// clang-format off
inline constexpr TileRow<BackwardPipelineTiles> kPipelinedBackwardRows[] = {
    {.families = Family::cdna4, .up_to_size = 64, .tiles = {.waves = 4, .wave_rows = 32, .occupancy = 2}},
    {.families = kCdna, .up_to_size = 64, .tiles = {.wave_rows = 32}},
    // The search for subnormals takes VGPRs.
    {.families = Family::cdna2, .types = DType::f16, .up_to_size = 128, .variants = kQuerySide},
    {.families = Family::cdna2, .types = DType::f16, .up_to_size = 128, .tiles = {.wave_rows = 32, .is_paired = true}},
    {.families = kCdna, .up_to_size = 128, .variants = kQuerySide, .tiles = {.wave_rows = 32}},
    {.families = kCdna, .up_to_size = 128, .tiles = {.wave_rows = 48, .is_paired = true}},
    {.families = kCdna, .up_to_size = 256, .variants = kQuerySide},
    {.families = Family::cdna4, .variants = kKeySide, .tiles = {.is_paired = true, .width = 256}},
    {.families = Family::cdna4, .types = DType::f16, .tiles = {.is_paired = true, .reads_ahead = 0}},
    {.families = Family::cdna4, .tiles = {.is_paired = true}},
    {.families = kCdna, .up_to_size = 256, .tiles = {.width = 128}},

    {.families = Family::rdna3, .up_to_size = 64, .variants = kQuerySide, .tiles = {.reads_ahead = 2}},
    {.families = Family::rdna3, .up_to_size = 128, .tiles = {.is_paired = true, .reads_ahead = 2}},
    {.families = Family::rdna3, .types = DType::f16, .variants = kKeySide, .tiles = {.waves = 16, .is_paired = true, .streamed = 16, .width = 128, .reads_ahead = 0}},
    {.families = Family::rdna3, .tiles = {.waves = 16, .is_paired = true, .streamed = 16, .width = 128}},

    {.families = Family::rdna4, .up_to_size = 64, .tiles = {.reads_ahead = 3}},
    {.families = Family::rdna4, .up_to_size = 128, .variants = kQuerySide, .tiles = {.reads_ahead = 3}},
    {.families = Family::rdna4, .up_to_size = 128, .tiles = {.waves = 16, .is_paired = true, .reads_ahead = 3}},
    {.families = Family::rdna4, .tiles = {.waves = 16, .is_paired = true, .streamed = 16, .reads_ahead = 2}},

    {.families = Family::nvidia, .up_to_size = 64, .variants = kQuerySide, .tiles = {.waves = 4, .occupancy = 4, .reads_ahead = 0}},
    {.families = Family::nvidia, .up_to_size = 64, .tiles = {.waves = 4, .occupancy = 3, .reads_ahead = 0}},
    {.families = Family::nvidia, .up_to_size = 128, .variants = kQuerySide, .tiles = {.waves = 4, .streamed = 64, .occupancy = 2, .reads_ahead = 0}},
    {.families = Family::nvidia, .up_to_size = 128, .tiles = {.wave_rows = 32, .is_paired = true, .reads_ahead = 2, .has_one_barrier = true}},
    {.families = Family::nvidia, .up_to_size = 256, .tiles = {.is_paired = true, .reads_ahead = 0}},
    {.families = Family::nvidia, .tiles = {.is_paired = true, .streamed = 16, .width = 128, .reads_ahead = 0}},
};

// With kWithScoreMods, for the sizes 64 and 128. Block masks seldom agree over more than 128 rows.
inline constexpr TileRow<BackwardPipelineTiles> kScoreModBackwardRows[] = {
    {.families = Family::cdna4, .up_to_size = 64, .tiles = {.waves = 4, .wave_rows = 32, .occupancy = 2}},
    {.families = kCdna, .up_to_size = 64, .variants = kQuerySide, .tiles = {.wave_rows = 32}},
    {.families = kCdna, .tiles = {.wave_rows = 32, .is_paired = true}},

    {.families = Family::rdna3, .up_to_size = 64, .variants = kQuerySide, .tiles = {.reads_ahead = 2}},
    {.families = Family::rdna3, .tiles = {.is_paired = true, .reads_ahead = 2}},
    {.families = Family::rdna4, .up_to_size = 64, .tiles = {.reads_ahead = 3}},
    {.families = Family::rdna4, .variants = kQuerySide, .tiles = {.waves = 16, .is_paired = true, .reads_ahead = 3}},
    {.families = Family::rdna4, .tiles = {.is_paired = true, .reads_ahead = 3}},

    {.families = Family::nvidia, .up_to_size = 64, .variants = kQuerySide, .tiles = {.waves = 4, .occupancy = 4, .reads_ahead = 0}},
    {.families = Family::nvidia, .up_to_size = 64, .tiles = {.waves = 4, .occupancy = 3, .reads_ahead = 0}},
    {.families = Family::nvidia, .variants = kQuerySide, .tiles = {.waves = 4, .streamed = 64, .occupancy = 2, .reads_ahead = 0}},
    {.families = Family::nvidia, .tiles = {.wave_rows = 32, .is_paired = true, .reads_ahead = 2, .has_one_barrier = true}},
};
// clang-format on
static_assert(lists_every_family(kPipelinedBackwardRows) && lists_every_family(kScoreModBackwardRows));

constexpr BackwardPipelineTiles backward_pipeline_tiles(ProductKind kind, int size, int variant) {
  const int side = side_of(variant);
  BackwardPipelineTiles tiles = variant == side
                                    ? find_tiles(kPipelinedBackwardRows, kind.family, kind.dtype, size, side)
                                    : find_tiles(kScoreModBackwardRows, kind.family, kind.dtype, size, side);
  tiles.variant = variant;
  tiles.depth = ceil_div(size, 64) * 64;
  tiles.width = min_of(tiles.width, tiles.depth);
  tiles.kind = kind;
  tiles.side = side;
  return tiles;
}

}  // namespace hipattn::kernels
