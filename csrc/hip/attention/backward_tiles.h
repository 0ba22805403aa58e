// The tiles of backward.h and of backward's smaller kernels, for each family. The host plans from the same
// table that the device compiles.
#pragma once

#include "hip/attention/backward_args.h"
#include "hip/attention/forward_tiles.h"

namespace hipattn::kernels {

// The side whose rows a workgroup owns. It streams the other side past them.
enum BackwardSide : int { kQuerySide, kKeySide };
// Added to a side, for the pipeline's kernels of narrow heads that take masks, biases, softcap and dropout.
inline constexpr int kWithScoreMods = 2;
constexpr int side_of(int variant) { return variant & ~kWithScoreMods; }
constexpr bool has_score_mods(int variant) { return (variant & kWithScoreMods) != 0; }

struct BackwardTiles {
  int waves = 4, wave_rows = 16;
  int streamed = 32;  // keys or queries at a time
  int width = 128;    // columns held at a time, and covered by one workgroup. It is cut to the head size.
  bool owned_in_lds = false;
  int occupancy = 1;  // workgroups on a compute unit

  ProductKind kind{};
  int side = kQuerySide;

  constexpr int rows() const { return waves * wave_rows; }
  constexpr int threads() const { return waves * wave_size(kind.family); }
  // Only the key side multiplies by its second streamed tile, dO, a second time.
  constexpr Sum second_sum() const { return side == kKeySide ? Sum::over_either : Sum::over_columns; }

  // Offsets in LDS, after the first owned tile.
  constexpr int second_owned() const { return owned_in_lds ? kind.padded_bytes(rows(), width) : 0; }
  constexpr int first_streamed() const { return 2 * second_owned(); }
  constexpr int second_streamed() const {
    return first_streamed() + kind.tile_bytes(streamed, width, Sum::over_either);
  }
  constexpr int scratch() const { return second_streamed() + kind.tile_bytes(streamed, width, second_sum()); }
  constexpr int row_terms() const { return scratch() + kind.scratch_bytes(rows(), streamed); }
  constexpr int lds_bytes() const {
    return row_terms() + (side == kKeySide ? streamed * int{sizeof(RowTerms)} : 0);
  }
};

// clang-format off
inline constexpr TileRow<BackwardTiles> kTiledBackwardRows[] = {
    {.families = kCdna, .up_to_size = 64, .tiles = {.occupancy = 2}},
    {.families = kCdna, .types = DType::f32, .tiles = {.waves = 8, .streamed = 16}},
    {.families = kCdna, .tiles = {.waves = 8}},
    // RDNA's VGPRs can't hold wide operands beside two wide accumulators, and gfx11 holds operands twice.
    {.families = Family::rdna4, .up_to_size = 64, .tiles = {.waves = 8}},
    {.families = Family::rdna4, .variants = kQuerySide, .tiles = {.waves = 8}},
    {.families = Family::rdna3, .up_to_size = 32},
    {.families = Family::rdna3, .up_to_size = 64, .variants = kQuerySide},
    {.families = Family::rdna3, .up_to_size = 64, .tiles = {.streamed = 16}},
    {.families = Family::rdna3, .variants = kQuerySide, .tiles = {.owned_in_lds = true}},
    {.families = kRdna, .tiles = {.streamed = 16, .owned_in_lds = true}},
    {.families = Family::nvidia, .up_to_size = 64, .tiles = {.streamed = 64, .owned_in_lds = true, .occupancy = 3}},
    {.families = Family::nvidia, .tiles = {.streamed = 64, .owned_in_lds = true, .occupancy = 2}},
};

inline constexpr TileRow<BackwardTiles> kScalarBackwardRows[] = {
    {.families = kWave32, .types = DType::f32, .up_to_size = 32, .tiles = {.owned_in_lds = true}},
    {.families = kWave32, .types = DType::f32, .tiles = {.streamed = 16, .width = 64, .owned_in_lds = true}},
    {.families = kWave32, .up_to_size = 64, .tiles = {.owned_in_lds = true}},
    {.families = kWave32, .tiles = {.streamed = 16, .owned_in_lds = true}},
    {.families = kWave64, .types = DType::f32, .up_to_size = 32, .tiles = {.waves = 2, .wave_rows = 32, .owned_in_lds = true}},
    {.families = kWave64, .types = DType::f32, .tiles = {.waves = 2, .wave_rows = 32, .streamed = 16, .width = 64, .owned_in_lds = true}},
    {.families = kWave64, .up_to_size = 64, .tiles = {.waves = 2, .wave_rows = 32, .owned_in_lds = true}},
    {.families = kWave64, .tiles = {.waves = 2, .wave_rows = 32, .streamed = 16, .owned_in_lds = true}},
};
// clang-format on
static_assert(lists_every_family(kTiledBackwardRows) &&
              lists_every_family(kScalarBackwardRows, KernelPath::scalar));

constexpr BackwardTiles backward_tiles(ProductKind kind, int size, int side) {
  BackwardTiles tiles =
      kind.lacks_matrix_units() ? BackwardTiles{.waves = 1, .streamed = 16, .width = 16, .owned_in_lds = true}
      : kind.is_matrix()        ? find_tiles(kTiledBackwardRows, kind.family, kind.dtype, size, side)
                                : find_tiles(kScalarBackwardRows, kind.family, kind.dtype, size, side);
  tiles.width = min_of(tiles.width, size);
  tiles.kind = kind;
  tiles.side = side;
  return tiles;
}

// The mask's gradient passes heads of any size through in slices, and at the end lays its sums out in LDS.
constexpr BackwardTiles mask_gradient_tiles(ProductKind kind) { return backward_tiles(kind, 32, kQuerySide); }
constexpr int mask_gradient_lds(const BackwardTiles& tiles) {
  return max_of(tiles.lds_bytes(), tiles.rows() * tiles.streamed * int{sizeof(float)});
}

// Wider heads pass through in slices.
constexpr BackwardTiles exact_delta_tiles(ProductKind kind) { return backward_tiles(kind, 64, kQuerySide); }

inline constexpr int kRowTermThreads = 256;
inline constexpr int kLanesInRowTerm = 8;
inline constexpr int kSinkThreads = 256;

}  // namespace hipattn::kernels
