// The sizes and LDS layouts of the kernels that train the indexer, which plans and kernels both read.
#pragma once

#include "hip/tile/layout.h"

namespace hipattn::kernels {

// Of gradients.h.
struct IndexerGradientTiles {
  static constexpr int kWaves = 4;
  static constexpr int kWaveRows = 16;
  static constexpr int kRows = kWaves * kWaveRows;
  static constexpr int kDepth = 128;

  ProductKind kind;

  constexpr int threads() const { return kWaves * wave_size(kind.family); }
  // Steps are not prefetched, so other workgroups must cover their loads.
  constexpr int workgroups_per_cu() const {
    return kind.family == Family::nvidia && kind.is_matrix() ? 3 : 2;
  }
  // No more than a wavefront has lanes. For f32, it is what fits in 64 KiB.
  constexpr int step_rows() const { return kind.dtype == DType::f32 ? 16 : 32; }

  // The parts of LDS, in order.
  constexpr int step_at() const { return kind.resident_bytes(kRows, kDepth); }
  constexpr int scratch_at() const {
    return step_at() + kind.tile_bytes(step_rows(), kDepth, Sum::over_either);
  }
  constexpr int factors_at() const { return scratch_at() + kind.scratch_bytes(kRows, step_rows()); }
  constexpr int lds_bytes() const { return factors_at() + step_rows() * int{sizeof(float)}; }
};

// Of key_sums.h.
inline constexpr int kKeySumThreads = 256;
inline constexpr int kKeySumKeys = 16;

// Of key_scatter.h.
inline constexpr int kScatterThreads = 512;
inline constexpr int kScatterThreadEntries = 8;
inline constexpr int kScatterStep = kScatterThreads * kScatterThreadEntries;
inline constexpr int kScatterCapacity = kScatterStep * 3 / 2;

struct alignas(kChunkBytes) ScatterLds {
  uint64_t wave_words[kScatterThreads / 32];
  int keys[kScatterCapacity], entries[kScatterCapacity];
};

}  // namespace hipattn::kernels
