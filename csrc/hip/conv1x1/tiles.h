// The tiles of the convolution's product. Plans and kernels both read them here.
#pragma once

#include "hip/tile/layout.h"

namespace hipattn::kernels {

// The product's two operands, as bits. A plain kernel's variant holds those that it gathers element by
// element. It reads the others in pieces of 16 bytes, or of 8 too if it copies them directly. A pipelined
// kernel's variant holds those that run along their outer index.
inline constexpr int kRight = 1;
inline constexpr int kLeft = 2;
inline constexpr int kBothSides = kLeft | kRight;

// A kernel's size is the rows of its tile.
inline constexpr int kLargeTile = 128;
inline constexpr int kSmallTile = 64;
inline constexpr int kTinyTile = 32;

// A pipelined kernel reaches this many bytes of an operand.
inline constexpr uint32_t kMaxAlignedSpan = (1U << 31) - kChunkBytes;

struct GemmTiles {
  ProductKind kind;
  int variant;
  int rows, columns, depth;
  int threads, wave_columns;
  int stages;  // tiles of an operand in LDS
  int blocks_per_unit;
  int output_passes = 1;  // in which a wave's rows go through LDS
  bool is_pipelined = false;

  constexpr int waves_across() const { return columns / wave_columns; }
  constexpr int wave_rows() const { return rows * waves_across() * wave_size(kind.family) / threads; }

  // A scalar product is slow enough that a long last step should stop early.
  constexpr int product_depth() const { return kind.is_matrix() ? depth : min_of(depth, 32); }

  // A direct copy goes to LDS without passing through registers.
  constexpr bool gathers(int side) const { return !is_pipelined && (variant & side) != 0; }
  constexpr bool runs_along_outer(int side) const { return is_pipelined && (variant & side) != 0; }
  constexpr bool copies_directly(int side) const { return kind.reads_across_rows() && !gathers(side); }
  // Of a pipelined kernel. To transpose in registers, short pieces of many lines make the fewest stores.
  constexpr int aligned_piece_bytes(int side) const {
    return runs_along_outer(side) && !copies_directly(side) ? kChunkBytes / 2 : kChunkBytes;
  }
  constexpr int slots(int side) const { return copies_directly(side) ? stages : min_of(stages, 2); }
  constexpr int extent(int side) const { return side == kLeft ? rows : columns; }
  constexpr int slot_bytes(int side) const {
    if (is_pipelined && !copies_directly(side)) return extent(side) * depth * element_bytes(kind.dtype);
    return kind.padded_bytes(extent(side), depth);
  }
  constexpr int operand_bytes(int side) const { return slots(side) * slot_bytes(side); }

  constexpr int output_pitch() const { return wave_columns + kChunkBytes / element_bytes(kind.dtype); }
  constexpr int output_bytes() const {
    return rows / output_passes * waves_across() * output_pitch() * element_bytes(kind.dtype);
  }
  constexpr int bias_bytes() const { return (rows + columns) * 4; }
  constexpr int lds_bytes() const {
    const int operands = operand_bytes(kLeft) + operand_bytes(kRight);
    return max_of((is_pipelined ? 0 : bias_bytes()) + operands, bias_bytes() + output_bytes());
  }
};

constexpr GemmTiles gemm_tiles(ProductKind kind, int size, int variant) {
  const auto tiles = [&](int columns, int depth, int threads, int wave_columns, int stages,
                         int blocks_per_unit, int output_passes = 1) {
    return GemmTiles{kind,    variant,      size,   columns,         depth,
                     threads, wave_columns, stages, blocks_per_unit, output_passes};
  };
  const int depth = kind.dtype == DType::f32 ? 16 : 32;
  const bool is_nvidia = kind.family == Family::nvidia;
  if (kind.lacks_matrix_units()) return {kind, variant, 32, 32, 16, 64, 32, 1, 1};
  if (!kind.is_matrix()) {
    if (size == kTinyTile) return is_nvidia ? tiles(32, 64, 128, 16, 2, 4) : tiles(64, 32, 128, 32, 2, 2);
    return is_nvidia ? tiles(64, depth, 128, 64, 2, 3) : tiles(128, depth, 256, 64, 2, 2, 2);
  }
  if (is_nvidia) {
    if (variant == kBothSides) return tiles(128, 32, 256, 64, 2, 2);
    if (size == kLargeTile) return tiles(128, 64, variant == 0 ? 256 : 128, 64, 2, 2);
    return variant == 0 ? tiles(128, 64, 128, 64, 2, 4) : tiles(128, 64, 256, 32, 2, 2);
  }
  // Twice the waves, because each holds two sets of sums (see wave_sums.h).
  if (kind.dtype == DType::f32 && size == kLargeTile) return tiles(128, depth, 512, 64, 2, 1, 2);
  // One stage and two passes let two blocks share the 64 KiB of a compute unit.
  const bool is_cramped = is_cdna(kind.family) && kind.family != Family::cdna4;
  return tiles(128, depth, 256, size / 2, is_cramped ? 1 : 2, 2, is_cramped ? 2 : 1);
}

// The tile and the step are the plain kernel's, so both split the weight's gradient alike.
constexpr GemmTiles pipelined_gemm_tiles(ProductKind kind, int size, int variant) {
  GemmTiles tiles = gemm_tiles(kind, size, 0);
  tiles.variant = variant;
  tiles.is_pipelined = true;
  tiles.stages = 2;
  return tiles;
}

}  // namespace hipattn::kernels
