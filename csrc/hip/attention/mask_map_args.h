// What the host passes to the kernels that look at a mask before attention does.
#pragma once

#include "hip/attention/args.h"

namespace hipattn::kernels {

// A mask's map has a byte of these for each block of kMapBlock queries and keys. It may claim too much.
enum BlockContents : uint8_t {
  kShowsKeys = 1,
  kHidesKeys = 2,   // with false or -inf
  kBiasesKeys = 4,  // with anything else but 0
  kAnyContents = 7,
};
inline constexpr int kMapBlock = 64;
inline constexpr int kMapThreads = 256;

struct MaskMapArgs {
  HeadsView mask;
  int queries, keys;  // 1 where the mask is broadcast
  uint8_t* map;       // [batch, head, row block, key block], likewise
  int blocks;
  Divisor key_blocks, row_blocks, heads;
  bool has_whole_chunks;
  // Reading all of a bias, to learn that it hides nothing, pays only if many workgroups then prefetch it.
  bool stops_at_bias;
};

inline constexpr int kOrderThreads = 1024;
inline constexpr int kMostOrderedTiles = 4096;

struct TileOrderArgs {
  AttentionArgs inputs;
  int32_t* order;  // [batch, head, tile], with one batch or head where the masks are broadcast
  Divisor heads;
  int tiles, tile_rows;
  bool owns_keys;
};

}  // namespace hipattn::kernels
