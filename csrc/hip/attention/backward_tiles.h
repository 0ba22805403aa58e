// The backward kernels' tiles for each family. The host plans from the same table that the device compiles.
#pragma once

#include "hip/attention/backward_args.h"
#include "hip/attention/forward_tiles.h"

namespace hipattn::kernels {

// The side whose rows a workgroup owns. It streams the other side past them.
enum BackwardSide : int { kQuerySide, kKeySide };

struct BackwardTiles {
  ProductKind kind;
  int side;
  int waves, wave_rows;
  int streamed;  // keys or queries at a time
  int width;     // columns held at a time, and covered by one workgroup
  bool owned_in_lds;
  int occupancy;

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
  constexpr int keep_bits() const {
    return row_terms() + (side == kKeySide ? streamed * int{sizeof(RowTerms)} : 0);
  }
  constexpr int lds_bytes() const { return keep_bits() + rows() * streamed / 8; }
};

constexpr BackwardTiles backward_tiles(ProductKind kind, int size, int side) {
  const Family family = kind.family;
  const int width = min_of(size, 128);
  if (kind.lacks_matrix_units()) return {kind, side, 1, 16, 16, 16, true, 1};
  if (!kind.is_matrix()) {
    const int columns = kind.dtype == DType::f32 ? min_of(width, 64) : width;
    const int wave_rows = wave_size(family) / 2;
    return {
        kind, side, 64 / wave_rows, wave_rows, columns * element_bytes(kind.dtype) < 256 ? 32 : 16, columns,
        true, 1};
  }
  if (family == Family::nvidia) return {kind, side, 4, 16, 64, width, true, width <= 64 ? 3 : 2};
  if (kind.dtype == DType::f32 && width > 64) return {kind, side, 8, 16, 16, width, false, 1};
  if (is_cdna(family)) return {kind, side, width <= 64 ? 4 : 8, 16, 32, width, false, width <= 64 ? 2 : 1};
  // RDNA's 256 VGPRs can't hold wide operands beside two wide accumulators, and gfx11 holds
  // operands twice.
  if (family == Family::rdna4 && (width <= 64 || side == kQuerySide))
    return {kind, side, 8, 16, 32, width, false, 1};
  return {kind, side, 4, 16, width > 32 && side == kKeySide ? 16 : 32, width, width > 64, 1};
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
