// The tiles of the Hopper kernels, for the host's plans and the device alike.
#pragma once

#include "hip/indexer/tiles.h"

namespace hipattn::kernels {

inline constexpr int kHopperRows = 128;
inline constexpr int kHopperThreads = 384;
// Blocks that stay can't take work from each other, so they need longer sections of a BlockOrder to even out.
inline constexpr int kHopperSectionFactor = 4;
inline constexpr int kHopperBarrierBytes = 256;

struct HopperForwardTiles {
  int size, keys, stages, query_stages;

  constexpr int lds_bytes() const {
    return 2 * size * (query_stages * kHopperRows + 2 * stages * keys) + kHopperBarrierBytes;
  }
};

constexpr HopperForwardTiles hopper_forward_tiles(int size) {
  if (size <= 128) return {size, 128, size == 64 ? 4 : 2, 2};
  return {size, 64, size == 192 ? 3 : 2, 1};
}

struct HopperBackwardTiles {
  int size, streamed, stages, owned_stages;
  int term_bytes;  // beside each first streamed tile

  constexpr int lds_bytes() const {
    return 4 * size * (owned_stages * kHopperRows + stages * streamed) + stages * term_bytes +
           kHopperBarrierBytes;
  }
};

constexpr HopperBackwardTiles hopper_backward_tiles(int size, bool owns_keys) {
  const int streamed = owns_keys ? 64 : 128;
  return {size, streamed, size * streamed > 128 * 64 ? 2 : 4, size == 64 ? 2 : 1,
          owns_keys ? 16 * streamed : 0};
}

// At a depth of 128, a wave's keys fill 128 registers of each lane. Where q waits in registers to be rounded,
// they get half.
constexpr IndexerTiles hopper_indexer_tiles(DType dtype, int depth, int variant) {
  const ProductKind kind{Family::nvidia, KernelPath::matrix, dtype};
  if (variant == kStoredAsF32) return {kind, 8, 32, depth, depth, 1, false, true};
  return {kind, 4, is_fp8(dtype) ? 128 : 64, depth, depth, 2, false, true};
}

}  // namespace hipattn::kernels
