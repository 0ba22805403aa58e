// The tiles of the convolution's product. Plans and kernels both read them here.
#pragma once

#include "hip/tile/layout.h"

namespace hipattn::kernels {

// A kernel's variant has a bit for each operand that it gathers element by element. It reads the others in
// pieces of 16 bytes, or of 8 too if it copies them directly.
inline constexpr int kGathersRight = 1;
inline constexpr int kGathersLeft = 2;
inline constexpr int kGathersBoth = kGathersLeft | kGathersRight;

// A kernel's size is the rows of its tile.
inline constexpr int kLargeTile = 128;
inline constexpr int kSmallTile = 64;
inline constexpr int kTinyTile = 32;

struct GemmTiles {
  ProductKind kind;
  int variant;
  int rows, columns, depth;
  int threads, wave_columns;
  int stages;  // tiles of an operand in LDS
  int blocks_per_unit;
  int output_passes = 1;  // in which a wave's rows go through LDS

  constexpr int waves_across() const { return columns / wave_columns; }
  constexpr int wave_rows() const { return rows * waves_across() * wave_size(kind.family) / threads; }

  // `side` is an operand's variant bit. A direct copy goes to LDS without passing through registers.
  constexpr bool gathers(int side) const { return (variant & side) != 0; }
  constexpr bool copies_directly(int side) const { return kind.reads_across_rows() && !gathers(side); }
  constexpr int slots(int side) const { return copies_directly(side) ? stages : min_of(stages, 2); }
  constexpr int extent(int side) const { return side == kGathersLeft ? rows : columns; }
  constexpr int slot_bytes(int side) const { return kind.padded_bytes(extent(side), depth); }
  constexpr int operand_bytes(int side) const { return slots(side) * slot_bytes(side); }

  constexpr int output_pitch() const { return wave_columns + kChunkBytes / element_bytes(kind.dtype); }
  constexpr int output_bytes() const {
    return rows / output_passes * waves_across() * output_pitch() * element_bytes(kind.dtype);
  }
  constexpr int bias_bytes() const { return (rows + columns) * 4; }
  constexpr int lds_bytes() const {
    return bias_bytes() + max_of(operand_bytes(kGathersLeft) + operand_bytes(kGathersRight), output_bytes());
  }
};

constexpr GemmTiles gemm_tiles(ProductKind kind, int size, int variant) {
  const bool wave64 = wave_size(kind.family) == 64;
  if (!kind.is_matrix()) {
    if (size == kTinyTile) return {kind, variant, 32, 64, 32, 128, 32, 2, 2};
    const int depth = kind.dtype == DType::f32 ? 16 : 32;
    return {kind, variant, size, 128, depth, 256, 64, 2, kind.family == Family::nvidia ? 2 : 1, size / 32};
  }
  if (kind.family == Family::nvidia) {
    if (size == kSmallTile)
      return {kind, variant, 64, variant == 0 ? 128 : 256, 32, 256, variant == 0 ? 32 : 64, 4, 2};
    return {kind, variant, 128, 128, 32, variant == kGathersBoth ? 128 : 256, 64, 4, 2};
  }
  // One stage and two passes let two blocks share the 64 KiB of a compute unit.
  const bool is_cramped = wave64 && kind.family != Family::cdna4;
  return {kind, variant,           size, 128, 32, 256, size == kSmallTile ? 32 : 64, is_cramped ? 1 : 2,
          2,    is_cramped ? 2 : 1};
}

}  // namespace hipattn::kernels
