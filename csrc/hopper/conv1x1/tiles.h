// The tiles of the convolution's product on Hopper, for the host's plans and the device alike.
#pragma once

#include "hip/conv1x1/args.h"
#include "hip/conv1x1/tiles.h"

namespace hipattn::kernels {

// A kernel's variant is 0, kLeft if it gathers the pixels, or this (see images.h).
inline constexpr int kWholeImages = 4;

inline constexpr int kGroupPixels = 64;
inline constexpr int kGemmPixels = 2 * kGroupPixels;
inline constexpr int kGemmStepDepth = 64;
inline constexpr int kHopperGemmThreads = 512;

// The last tile may be this much wider, so that a few more filters don't cost a whole tile.
inline constexpr int kExtraFilters = 32;

inline constexpr int kSectorBytes = 32;  // the least that L2 hands over

inline constexpr int kPixelSlotBytes = kGemmPixels * kGemmStepDepth * 2;
inline constexpr int kMostGemmStages = 5;
inline constexpr int kGemmSlotsOffset = 3 * 1024;

// Unless its rows are copied in bulk, a consumer warpgroup's output passes through LDS in square parts.
inline constexpr int kPartSide = kGroupPixels;
inline constexpr int kPartBytes = kPartSide * kPartSide * 2;

// A plan keeps weights only if that leaves this many stages. Others have what their LDS holds.
inline constexpr int kAmpleGemmStages = 4;

// How a workgroup of gemm.h works, and shares out its LDS.
struct HopperGemmPlan {
  int group_pixels;
  int stages;
  int weight_slot_bytes;
  int output_offset;
  int output_row_bytes;  // 0 unless the output's rows are copied in bulk
  bool keeps_weights;    // each step of the depth then has a slot, filled once
  bool evicts_pixels_first;
  bool has_room_in_l1;  // for lines that start inside a sector
};

struct HopperGemmArgs : GemmArgs {
  HopperGemmPlan plan;
};

}  // namespace hipattn::kernels
