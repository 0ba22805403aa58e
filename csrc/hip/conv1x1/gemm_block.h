// A workgroup's part of the product that args.h describes, whichever main loop sums it. It owns rows x
// columns of the output and a split of the depth, and its waves form a grid over that tile.
#pragma once

#include "hip/conv1x1/output.h"

namespace hipattn::kernels {

template <class Tiling>
struct GemmBlock {
  static constexpr GemmTiles kTiles = Tiling::kTiles;
  static constexpr DType kType = kTiles.kind.dtype;
  static constexpr int kRows = kTiles.rows;
  static constexpr int kColumns = kTiles.columns;
  static constexpr int kDepth = kTiles.depth;
  static constexpr int kWaveRows = kTiles.wave_rows();
  static constexpr int kWaveColumns = kTiles.wave_columns;
  static constexpr int kWavesAcross = kTiles.waves_across();
  static constexpr int kBiasBytes = kTiles.bias_bytes();
  static_assert(kTiles.lds_bytes() <= lds_limit(kFamily) && max_of(kRows, kColumns) <= kTiles.threads);

  HIPATTN_DEVICE GemmBlock(const GemmArgs& arguments, unsigned block) : args(arguments) {
    // Blocks go to the dies in turn. Those that share a slow tile should meet in one die's L2.
    const bool keeps_to_die = max_xcds(kFamily) > 1 && block < args.blocks_in_rounds;
    split = static_cast<int>(block);
    const int die = keeps_to_die ? args.dies.take_from(split) : 0;
    const int fast_tile = args.fast_tiles.take_from(split);
    if (keeps_to_die) split = split * args.dies.value + die;
    const int slow_tile = args.slow_tiles.take_from(split);
    row = (args.rows_are_fast ? fast_tile : slow_tile) * kRows;
    column = (args.rows_are_fast ? slow_tile : fast_tile) * kColumns;
    first_depth = split * args.split_depth;
    depth_end = first_depth + min_of(args.split_depth, args.depth - first_depth);
    steps = ceil_div(depth_end - first_depth, kDepth);

    wave_row = wave_index() / kWavesAcross * kWaveRows;
    wave_column = wave_index() % kWavesAcross * kWaveColumns;
    wave_has_output = row + wave_row < args.rows && column + wave_column < args.columns;
    sums_rows = args.row_sum_column >= 0 && column == 0;
  }

  // Whether this thread sums the left operand's row of its own index.
  HIPATTN_DEVICE bool sums_row() const { return sums_rows && thread_index() < kRows; }

  template <class Operand>
  static HIPATTN_DEVICE float sum_of_row(const Operand& operand, int index) {
    float sum = 0;
    HIPATTN_NO_UNROLL
    for (int depth = 0; depth < kDepth; depth += kChunkLength<kType>) {
      Chunk<kType> chunk{};
      if constexpr (Operand::kDepthIsMinor) chunk = operand.chunk(index, depth);
      HIPATTN_UNROLL
      for (int e = 0; e < kChunkLength<kType>; ++e) {
        sum += to_float<kType>(Operand::kDepthIsMinor ? chunk[e] : *operand.address(index, depth + e));
      }
    }
    return sum;
  }

  // Of the tile's row or column that has this thread's index.
  HIPATTN_DEVICE Element<kType> load_bias() const {
    const int channel = (biases_rows() ? row : column) + thread_index();
    if (args.bias_index == Index::neither || channel >= (biases_rows() ? args.rows : args.columns)) return 0;
    return static_cast<const Element<kType>*>(args.bias)[channel * args.bias_stride];
  }

  // To the start of LDS: the fp32 bias of each row, then of each column.
  HIPATTN_DEVICE void stage_bias(Element<kType> bias, char* lds) const {
    auto* staged = reinterpret_cast<float*>(lds) + thread_index();
    if (thread_index() < kRows) staged[0] = biases_rows() ? to_float<kType>(bias) : 0;
    if (thread_index() < kColumns) staged[kRows] = biases_rows() ? 0 : to_float<kType>(bias);
  }

  // The epilogue. The waves' rounded output passes through LDS behind the bias, after a barrier.
  template <class Sums>
  HIPATTN_DEVICE void store(const Sums& sums, float row_sum, char* lds) const {
    const GemmOutput<Tiling> output(args, row + wave_row, column + wave_column);
    if (args.partials != nullptr) {
      float* partials = args.partials + int64_t{split} * args.rows * args.partial_pitch;
      output.store_partials(sums, partials);
      if (sums_row() && row + thread_index() < args.rows) {
        partials[int64_t{row + thread_index()} * args.partial_pitch + args.row_sum_column] = row_sum;
      }
      return;
    }
    workgroup_sync();
    if (!wave_has_output) return;
    const float* row_bias = reinterpret_cast<const float*>(lds) + wave_row;
    const float* column_bias = reinterpret_cast<const float*>(lds) + kRows + wave_column;
    output.store(sums, lds + kBiasBytes, wave_index(), [&](float sum, int r, int c) HIPATTN_LAMBDA {
      return sum + (row_bias[r] + column_bias[c]);
    });
  }

  const GemmArgs& args;
  int row, column, split;
  int first_depth, depth_end, steps;
  int wave_row, wave_column;  // from the tile's corner
  bool wave_has_output, sums_rows;

 private:
  HIPATTN_DEVICE bool biases_rows() const { return args.bias_index == Index::outer; }
};

}  // namespace hipattn::kernels
