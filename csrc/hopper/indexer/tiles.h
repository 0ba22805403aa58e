// The tiles and arguments of Hopper's indexer, for the host's plans and the device alike.
#pragma once

#include "hip/indexer/tiles.h"
#include "hopper/attention/tiles.h"

namespace hipattn::kernels {

inline constexpr int kSlotRows = 64;    // keys, or heads of one token
inline constexpr int kStripKeys = 128;  // which one consumer warpgroup takes together
inline constexpr int kSlotMetadataBytes = 1024;
inline constexpr int kStagingBytes = 16 << 10;  // for each producer wave

struct HopperIndexerTiles {
  int row_bytes;
  bool rounds;  // float32 to float16

  // As many as the registers hold: a workgroup reads all of its tokens' q from L2 for each tile of keys.
  constexpr int strips() const { return row_bytes == 128 ? 6 : 4; }
  // Narrow slots leave room for L1, through which copies of under 16 bytes pass.
  constexpr int slots() const { return rounds ? 9 : row_bytes == 128 ? 16 : 13; }
  constexpr int slot_bytes() const { return kSlotRows * row_bytes + kSlotMetadataBytes; }
  constexpr int staging_at() const { return slots() * slot_bytes(); }
  constexpr int barriers_at() const { return staging_at() + (rounds ? 4 * kStagingBytes : 0); }
  constexpr int lds_bytes() const { return barriers_at() + kHopperBarrierBytes; }
};

constexpr HopperIndexerTiles hopper_indexer_tiles(DType dtype, int depth, int variant) {
  return {depth * element_bytes(dtype), variant == kStoredAsF32};
}

// A work item is one group of tokens with one split of the keys.
struct HopperIndexerArgs : IndexerScoresArgs {
  int work_items;
  int larger_groups;       // a batch's first, which have one token more than `workgroup_tokens`
  Divisor section_groups;  // 1 or all: work items go by section, then split, then group
  int tile_keys;
  int q_copy_bytes, k_copy_bytes;  // 16, 8 or 4, as the rows' starts and length allow, or else 0
  bool reads_keys_once;
};

}  // namespace hipattn::kernels
