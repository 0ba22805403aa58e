// The indexer's tiles and LDS, which the host's plans and the kernels both read.
#pragma once

#include "hip/indexer/args.h"

namespace hipattn::kernels {

// A score kernel's `variant`: how q and k are stored. Its DType is what gets multiplied.
inline constexpr int kStoredAsMultiplied = 0;
inline constexpr int kStoredAsF32 = 1;  // and rounded to f16
inline constexpr int kStoredAsFp8 = 2;  // in either format, and widened to f16

inline constexpr int kStepHeads = 32;
inline constexpr int kMaxBlockTokens = 32;  // a set of them is one word
inline constexpr int kMaxBlockWeights =
    2048;                                // of a pipelined kernel, with each token's padded to whole steps
inline constexpr int kTailParts = 4;     // the workgroups that share each of a launch's last groups of tokens
inline constexpr int kLibraryTile = 16;  // the side of rocWMMA's fragments

struct IndexerTiles {
  ProductKind kind;
  int waves, wave_keys;
  int depth, step_depth;
  int blocks_per_unit;
  bool uses_library;
  bool is_pipelined = false;
  bool defers_sums = false;
  int key_turns = 1;

  constexpr IndexerTiles pipelined(bool pipelines) const {
    IndexerTiles tiles = *this;
    tiles.is_pipelined = pipelines;
    tiles.defers_sums = pipelines && kind.family == Family::nvidia;
    if (tiles.defers_sums && waves == 8) {
      tiles.wave_keys = 64;
      tiles.key_turns = 4;
    }
    return tiles;
  }

  constexpr int threads() const { return waves * wave_size(kind.family); }
  constexpr int keys() const { return waves * wave_keys; }
  constexpr int slices() const { return depth / step_depth; }

  // The parts of LDS, in order.
  constexpr int lds_wave_keys() const { return wave_keys / key_turns; }
  constexpr int wave_key_bytes() const { return slices() * kind.resident_bytes(lds_wave_keys(), step_depth); }
  constexpr int stage_bytes() const {
    return kind.padded_bytes(kStepHeads, step_depth) + (is_pipelined ? 0 : kStepHeads * int{sizeof(float)});
  }
  constexpr int wave_scratch_bytes() const {
    return uses_library ? wave_keys * kLibraryTile * int{sizeof(float)} : 0;
  }
  constexpr int stages_at() const { return waves * wave_key_bytes(); }
  constexpr int scratch_at() const { return stages_at() + 2 * stage_bytes(); }
  constexpr int key_offsets_at() const { return scratch_at() + waves * wave_scratch_bytes(); }
  constexpr int ranges_at() const { return key_offsets_at() + keys() * int{sizeof(int64_t)}; }
  constexpr int weights_at() const { return ranges_at() + kMaxBlockTokens * int{sizeof(KeyRange)}; }
  constexpr int lds_bytes() const {
    return weights_at() + (is_pipelined ? kMaxBlockWeights * int{sizeof(float)} : 0);
  }
};

// A block reads all of its tokens' q from L2 for each tile of keys, so it holds as many keys as will fit.
constexpr IndexerTiles indexer_tiles(Family family, KernelPath path, DType dtype, int depth, int variant) {
  const ProductKind kind{family, path == KernelPath::matrix ? path : KernelPath::scalar, dtype};
  if (!kind.is_matrix()) {
    IndexerTiles tiles{kind, 4, 32, depth, 64, 2, path == KernelPath::rocwmma};
    if (tiles.lds_bytes() > lds_limit(family)) tiles.wave_keys = 16;
    if (tiles.lds_bytes() > lds_limit(family)) tiles.waves = 2;
    return tiles;
  }
  const int step_depth = min_of(depth, 128);
  const int shrink = depth > 128 ? 2 : 1;
  if (dtype == DType::f32) return {kind, 4, 32 / shrink, depth, 64, 2, false};
  if (is_rdna(family)) return {kind, 8, 32 / shrink, depth, step_depth, 2, false};
  // What must be converted waits in registers on its way to LDS, and needs some of those that hold keys.
  if (family == Family::nvidia && variant != kStoredAsMultiplied)
    return {kind, 8, 32 / shrink, depth, step_depth, 1, false};
  return {kind, 4, 64 / shrink, depth, step_depth, 2, false};
}

// The selection kernel sorts up to this many candidates at once. Its counters share their LDS.
inline constexpr int kSelectCapacity = 4096;
inline constexpr int kSelectThreads = 512;
inline constexpr int kSelectLdsBytes = kSelectCapacity * int{sizeof(uint64_t)} + kChunkBytes;

inline constexpr int kPageCheckThreads = 256;
inline constexpr int kPageCheckEntries = 8 * kPageCheckThreads;  // of the table, for each block

}  // namespace hipattn::kernels
