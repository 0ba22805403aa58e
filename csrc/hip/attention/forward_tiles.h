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

  constexpr int rows() const { return waves * wave_rows; }
  constexpr int threads() const { return waves * wave_size(kind.family); }

  // Offsets in LDS, after Q.
  constexpr int key_tile() const { return kind.resident_bytes(rows(), depth); }
  constexpr int value_tile() const { return key_tile() + kind.tile_bytes(keys, depth, Sum::over_columns); }
  constexpr int scratch() const { return value_tile() + kind.tile_bytes(keys, values, Sum::over_rows); }
  constexpr int keep_bits() const { return scratch() + kind.scratch_bytes(rows(), keys); }
  constexpr int lds_bytes(int variant) const {
    return keep_bits() + (variant == kGeneralForward ? rows() * keys / 8 : 0);
  }
};

// For the sizes 64 and 128.
constexpr ForwardTiles alternative_forward_tiles(ProductKind kind, int size) {
  const auto tiles = [&](int waves, int wave_rows, int keys, int blocks_per_unit) {
    return ForwardTiles{kind, waves, wave_rows, keys, size, size, blocks_per_unit};
  };
  if (kind.family == Family::nvidia) return size == 64 ? tiles(8, 16, 64, 2) : tiles(8, 16, 64, 1);
  if (is_rdna(kind.family)) return size == 64 ? tiles(4, 32, 32, 1) : tiles(8, 16, 32, 1);
  // One large block reads K and V half as often. Two small ones work during each other's barriers.
  return size == 64 ? tiles(8, 32, 64, 1) : tiles(4, 32, kind.family == Family::cdna4 ? 64 : 32, 2);
}

constexpr ForwardTiles forward_tiles(ProductKind kind, int size, int variant) {
  const Family family = kind.family;
  const bool plain = variant == kPlainForward;
  if (kind.stands_in()) return {kind, 1, 16, 16, 16, 16, 1};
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
  if (family == Family::nvidia) {
    if (size == kAnyHeadSize) return {kind, 4, 16, 64, 128, 256, 2};
    if (size > 128) return {kind, 4, 16, size == 256 && !plain ? 32 : 64, size, size, 2};
    return {kind, 4, plain ? 32 : 16, 64, size, size, plain ? 2 : 3};
  }
  if (kind.dtype == DType::f32) return {kind, 4, 16, 32, min_of(size, 128), min_of(size, 128), 2};
  if (is_cdna(family)) {
    const int keys = size <= 96 || (size == 128 && plain) || family == Family::cdna4 ? 64 : 32;
    if (size == kAnyHeadSize) return {kind, 4, 16, keys, 128, 256, 2};
    if (!plain) return {kind, 4, 16, keys, size, size, 2};
    return size <= 64 ? ForwardTiles{kind, 4, 32, keys, size, size, 2}
                      : ForwardTiles{kind, 8, size <= 128 ? 32 : 16, keys, size, size, 1};
  }
  // RDNA has 256 registers a lane, and gfx11 holds Q twice.
  const int depth = size == kAnyHeadSize || family == Family::rdna3 ? min_of(size, 128) : size;
  const int values = size == 192 ? 96 : min_of(size, 128);
  return {kind, plain ? 8 : 4, 16, size <= 64 || (plain && size <= 128) ? 64 : 32, depth, values, 1};
}

// The merge kernel gives each wave this many columns of a row.
inline constexpr int kMergeColumns = 32;
inline constexpr int kMergeThreads = 128;

}  // namespace hipattn::kernels
