// The forward kernel's tiles for each family. The host plans from the same table that the device compiles.
#pragma once

#include "hip/tile/layout.h"

namespace hipattn::kernels {

// `plain` has taller tiles, and finds the registers for them by leaving out masks, biases, dropout, pages and
// split keys. `alternative` is `plain` with other tiles, and runs only where `tune` found it faster.
enum ForwardVariant : int { kGeneralForward, kPlainForward, kAlternativeForward };

// The size that takes every head, in pieces.
inline constexpr int kAnyHeadSize = 512;

struct ForwardTiles {
  ProductKind kind;
  int waves, wave_rows;
  int keys;
  int depth;   // columns of Q and K held at a time
  int values;  // columns of V that one block covers
  int blocks_per_unit;
  // For wide_forward.h: the waves that share their rows, and the columns of Q that they keep in registers.
  int peers = 1, held = 0;
  bool is_pipelined = false;  // for pipelined_forward.h

  constexpr bool is_wide() const { return held > 0; }
  constexpr int rows() const { return waves / peers * wave_rows; }
  constexpr int threads() const { return waves * wave_size(kind.family); }

  // Offsets in LDS, after Q.
  constexpr int key_tile() const { return kind.resident_bytes(rows(), depth); }
  constexpr int value_tile() const { return key_tile() + kind.tile_bytes(keys, depth, Sum::over_columns); }
  constexpr int scratch() const { return value_tile() + kind.tile_bytes(keys, values, Sum::over_rows); }
  constexpr int keep_bits() const { return scratch() + kind.scratch_bytes(rows(), keys); }

  // The same for wide heads.
  constexpr int wide_slots() const { return (values - held) / depth * kind.padded_bytes(rows(), depth); }
  constexpr int wide_slot_bytes() const {
    return max_of(kind.tile_bytes(keys, depth, Sum::over_columns),
                  kind.tile_bytes(keys, depth, Sum::over_rows));
  }
  constexpr int wide_weights() const { return wide_slots() + 2 * wide_slot_bytes(); }
  constexpr int wide_row_values() const { return wide_weights() + kind.padded_bytes(rows(), keys); }
  // A piece of Q that is held passes through the slots and what follows them.
  constexpr int wide_keep_bits() const {
    return max_of(wide_row_values() + rows() * peers * int{sizeof(float)},
                  wide_slots() + kind.padded_bytes(rows(), depth));
  }

  // A pipeline holds two stages of K and V, in whole panels (swizzled_tile.h).
  constexpr int staged_columns() const { return ceil_div(depth, 64) * 64; }

  constexpr int lds_bytes(int variant) const {
    if (is_pipelined) return 4 * keys * staged_columns() * element_bytes(kind.dtype);
    return (is_wide() ? wide_keep_bits() : keep_bits()) +
           (variant == kGeneralForward ? rows() * keys / 8 : 0);
  }
};

// For 16-bit heads over 128 on RDNA, whose lanes have 256 registers, and over 256 elsewhere.
constexpr ForwardTiles wide_forward_tiles(ProductKind kind, int size, int variant) {
  const auto tiles = [&](int rows, int peers, int keys, int piece, int held) {
    return ForwardTiles{kind, rows / 16 * peers, 16, keys, piece, size, 1, peers, held};
  };
  if (kind.family == Family::nvidia) return tiles(64, 2, 32, 256, 256);
  if (is_cdna(kind.family)) return tiles(64, 2, 64, kind.family == Family::cdna4 ? 256 : 128, 512);
  if (kind.family == Family::rdna4)
    return size == 512 ? tiles(32, 4, 64, 128, 256) : tiles(64, 2, 64, size / 2, size);
  // gfx11 holds each element of Q twice.
  if (size == 512) return tiles(32, 4, 64, 64, 128);
  return variant == kPlainForward ? tiles(64, 2, 64, 64, 128) : tiles(64, 2, 32, size / 2, size / 2);
}

// For the sizes 64 and 128.
constexpr ForwardTiles alternative_forward_tiles(ProductKind kind, int size) {
  const auto tiles = [&](int waves, int wave_rows, int keys, int blocks_per_unit) {
    return ForwardTiles{kind, waves, wave_rows, keys, size, size, blocks_per_unit};
  };
  if (kind.family == Family::nvidia) return size == 64 ? tiles(8, 16, 64, 2) : tiles(8, 16, 64, 1);
  if (is_rdna(kind.family)) return size == 64 ? tiles(4, 32, 32, 1) : tiles(8, 16, 32, 1);
  // The tiled loop, in two small blocks that work during each other's barriers.
  return tiles(4, 32, size == 64 || kind.family == Family::cdna4 ? 64 : 32, 2);
}

// gfx950's loads need a longer stage to land in, and its LDS has the room. The widest heads take a
// SIMD's registers for one wave.
constexpr ForwardTiles pipelined_forward_tiles(ProductKind kind, int size) {
  const int keys = kind.family == Family::cdna4 ? 64 : 32;
  const int waves = size > 64 && size <= (kind.family == Family::cdna4 ? 192 : 128) ? 8 : 4;
  return {kind, waves, 32, keys, size, size, size <= 64 ? 3 : 1, 1, 0, true};
}

constexpr ForwardTiles forward_tiles(ProductKind kind, int size, int variant) {
  const Family family = kind.family;
  const bool plain = variant == kPlainForward;
  if (kind.lacks_matrix_units()) return {kind, 1, 16, 16, 16, 16, 1};
  if (variant == kAlternativeForward) return alternative_forward_tiles(kind, size);
  if (!kind.is_matrix()) {
    const int width = min_of(size, 128);
    const int wave_rows = wave_size(family) / 2;
    return {kind,
            64 / wave_rows,
            wave_rows,
            32,
            kind.dtype == DType::f32 ? min_of(width, 64) : width,
            width,
            family == Family::nvidia && size <= 64 ? 3 : 1};
  }
  if (kind.dtype != DType::f32 && size > (is_rdna(family) ? 128 : 256))
    return wide_forward_tiles(kind, size, variant);
  if (family == Family::nvidia) {
    if (size > 128) return {kind, 4, 16, size == 256 && !plain ? 32 : 64, size, size, 2};
    if (!plain) return {kind, 4, 16, 64, size, size, 3};
    return {kind, 4, 32, size == 64 ? 128 : 64, size, size, size == 32 ? 3 : 2};
  }
  if (kind.dtype == DType::f32) return {kind, 4, 16, 32, min_of(size, 128), min_of(size, 128), 2};
  if (is_cdna(family)) {
    const int keys = size <= 96 || (size == 128 && plain) || family == Family::cdna4 ? 64 : 32;
    if (!plain) return {kind, 4, 16, keys, size, size, 2};
    // Only the tile product restores gfx90a's subnormals.
    if (!kind.flushes_subnormals()) return pipelined_forward_tiles(kind, size);
    return size <= 64 ? ForwardTiles{kind, 4, 32, keys, size, size, 2}
                      : ForwardTiles{kind, 8, size <= 128 ? 32 : 16, keys, size, size, 1};
  }
  return {kind, plain ? 8 : 4, 16, size <= 64 || plain ? 64 : 32, size, size, 1};
}

// The merge kernel gives each wave this many columns of a row.
inline constexpr int kMergeColumns = 32;
inline constexpr int kMergeThreads = 128;

}  // namespace hipattn::kernels
