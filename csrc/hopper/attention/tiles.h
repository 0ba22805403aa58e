// The tiles of Hopper's attention kernels, and the workgroup that the indexer shares, for the host's plans
// and the device alike.
#pragma once

#include "hip/attention/backward_tiles.h"

namespace hipattn::kernels {

inline constexpr int kHopperRows = 128;
inline constexpr int kHopperThreads = 384;
// Persistent workgroups can't take work from each other, so they need longer sections of a TileScheduler to
// even out.
inline constexpr int kHopperSectionFactor = 4;
inline constexpr int kHopperBarrierBytes = 256;

inline constexpr int kStagedRowsBytes = 16 * 128;

struct HopperForwardTiles {
  int size, groups, keys, stages, query_stages;
  int mask_bytes = 0;

  constexpr int rows() const { return 64 * groups; }
  constexpr int width() const { return max_of(size, 64); }  // of a tile in LDS
  constexpr int threads() const { return 128 * (1 + groups); }
  constexpr int metadata_bytes() const { return 32 + 24 * rows(); }  // of a TileMetadata
  constexpr int metadata_stages() const { return query_stages + 1; }
  constexpr int barrier_bytes() const { return 16 * (metadata_stages() + query_stages + 2 * stages); }
  constexpr int lds_bytes() const {
    return 2 * width() * (query_stages * rows() + 2 * stages * keys) + rows() / 16 * kStagedRowsBytes +
           mask_bytes + metadata_stages() * metadata_bytes() + barrier_bytes();
  }
};

// A variant is the number of groups that compute, plus this if an operand may run along its positions in
// memory.
inline constexpr int kMayTranspose = 1;
// The variant that takes masks, biases, softcap and dropout. It has two groups.
inline constexpr int kModifiesScores = 8;

// Of the MaskTiles of two groups.
constexpr int hopper_mask_bytes(int streamed, bool owns_keys) {
  return owns_keys ? kHopperRows / 16 * streamed * mask_tile_pitch(Family::nvidia, 16, true)
                   : kHopperRows * mask_tile_pitch(Family::nvidia, streamed, false);
}

// Four consumer warpgroups have the registers only up to the size 64.
constexpr HopperForwardTiles hopper_forward_tiles(int size, int variant) {
  if (variant == kModifiesScores) return {size, 2, 64, size == 64 ? 6 : 3, 2, hopper_mask_bytes(64, false)};
  const int groups = variant & ~kMayTranspose;
  if (groups == 4) return {size, groups, 64, 6, 2};
  if (size <= 64) return {size, groups, 128, 4, 3};
  if (size == 128) return {size, groups, 128, 2, 2};
  return {size, groups, 64, size == 192 ? 3 : 2, 1};
}

inline constexpr int kCompactRows = 64;
inline constexpr int kCompactKeys = 64;

struct CompactForwardTiles {
  int size, stages, occupancy;

  constexpr int lds_bytes() const { return stages * 4 * kCompactKeys * size; }
};

constexpr CompactForwardTiles compact_forward_tiles(int size) {
  return size == 64 ? CompactForwardTiles{size, 3, 4} : CompactForwardTiles{size, 2, 3};
}

struct HopperBackwardTiles {
  int size, streamed, stages, owned_stages;
  int term_bytes;  // beside each first streamed tile
  int mask_bytes;

  constexpr int lds_bytes() const {
    return 4 * size * (owned_stages * kHopperRows + stages * streamed) + stages * term_bytes +
           kHopperRows / 16 * kStagedRowsBytes + mask_bytes + kHopperBarrierBytes;
  }
};

constexpr HopperBackwardTiles hopper_backward_tiles(int size, int variant) {
  const bool owns_keys = side_of(variant) == kKeySide, has_mods = has_score_mods(variant);
  const int streamed = owns_keys || has_mods ? 64 : 128;
  const int stages = size * streamed > 128 * 64 ? 2 : has_mods && size == 128 ? 3 : 4;
  return {size,
          streamed,
          stages,
          size == 64 ? 2 : 1,
          owns_keys ? 16 * streamed : 0,
          has_mods ? hopper_mask_bytes(streamed, owns_keys) : 0};
}

}  // namespace hipattn::kernels
