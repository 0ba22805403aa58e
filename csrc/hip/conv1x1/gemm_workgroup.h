// A workgroup's share of the GEMM that args.h describes, for either main loop: a tile of the output, and a
// split of the depth. Its wavefronts form a grid over the tile.
#pragma once

#include "hip/conv1x1/args.h"
#include "hip/conv1x1/tiles.h"
#include "hip/tile/product.h"

namespace hipattn::kernels {

// What a kernel's parts know at compile time.
template <DType Type, KernelPath Path, int Size, int Variant, bool IsPipelined>
struct GemmConfig {
  static constexpr GemmTiles kTiles = gemm_tiles({kFamily, Path, Type}, Size, Variant, IsPipelined);
  static constexpr DType kType = Type;
  static constexpr int kDepth = kTiles.depth;
  static constexpr int kStages = kTiles.stages;
  static constexpr int kWaveRows = kTiles.wave_rows();
  static constexpr int kWaveColumns = kTiles.wave_columns;
  using Product = TileProduct<Type, Path>;
  using Sums = Accumulator<Product, kWaveRows, kWaveColumns>;

  // For entry.h.
  using Args = GemmArgs;
  static constexpr int kThreads = kTiles.threads;
  static constexpr int kWorkgroupsPerCu = kTiles.occupancy;
  static constexpr int kLdsBytes = kTiles.lds_bytes();
  static_assert(kLdsBytes <= lds_limit(kFamily));
};

// The first row and column of a tile of the output.
struct TileCorner {
  int row, column;

  // Moves to a persistent workgroup's next tile, if it has one.
  HIPATTN_DEVICE bool advance(const GemmArgs& args) {
    if (args.row_step >= args.rows - row || args.column_step >= args.columns - column) return false;
    row += args.row_step;
    column += args.column_step;
    return true;
  }
};

template <class Config>
struct GemmWorkgroup {
  HIPATTN_DEVICE GemmWorkgroup(const GemmArgs& arguments, unsigned index) : args(arguments) {
    // Workgroups go to the XCDs in turn. Those that share a slow tile should meet in one XCD's L2.
    const bool keeps_to_xcd = max_xcds(kFamily) > 1 && index < args.swizzled_workgroups;
    split = static_cast<int>(index);
    const int xcd = keeps_to_xcd ? args.xcds.take_from(split) : 0;
    const int fast_tile = args.fast_tiles.take_from(split);
    if (keeps_to_xcd) split = split * args.xcds.value + xcd;
    const int slow_tile = args.slow_tiles.take_from(split);
    tile.row = (args.rows_are_fast ? fast_tile : slow_tile) * kRows;
    tile.column = (args.rows_are_fast ? slow_tile : fast_tile) * kColumns;
    first_depth = split * args.split_depth;
    depth_end = first_depth + min_of(args.split_depth, args.depth - first_depth);
    steps = ceil_div(depth_end - first_depth, Config::kDepth);

    wave_row = wave_index() / kWavesAcross * Config::kWaveRows;
    wave_column = wave_index() % kWavesAcross * Config::kWaveColumns;
    sums_rows = args.row_sum_column >= 0 && tile.column == 0;
  }

  HIPATTN_DEVICE bool wave_has_output() const {
    return tile.row + wave_row < args.rows && tile.column + wave_column < args.columns;
  }

  // For the bias's gradient: whether this thread sums the left operand's row of its own index.
  HIPATTN_DEVICE bool sums_row() const { return sums_rows && thread_index() < kRows; }

  template <class Operand>
  static HIPATTN_DEVICE float sum_of_row(const Operand& operand, int index) {
    constexpr DType kType = Config::kType;
    float sum = 0;
    HIPATTN_NO_UNROLL
    for (int depth = 0; depth < Config::kDepth; depth += kChunkLength<kType>) {
      Chunk<kType> chunk{};
      if constexpr (Operand::kDepthIsMinor) chunk = Chunk<kType>::load(operand.address(index, depth));
      HIPATTN_UNROLL
      for (int e = 0; e < kChunkLength<kType>; ++e) {
        sum += to_float<kType>(Operand::kDepthIsMinor ? chunk[e] : *operand.address(index, depth + e));
      }
    }
    return sum;
  }

  const GemmArgs& args;
  TileCorner tile;
  int split, first_depth, depth_end, steps;
  int wave_row, wave_column;  // from the tile's corner
  bool sums_rows;

 private:
  static constexpr int kRows = Config::kTiles.rows;
  static constexpr int kColumns = Config::kTiles.columns;
  static constexpr int kWavesAcross = Config::kTiles.waves_across();
  static_assert(kRows <= Config::kThreads);
};

}  // namespace hipattn::kernels
