// The product's main loop for 16-bit operands that both run in aligned pieces. `Size` is the rows of a tile,
// and `Variant` holds the operands that run along their outer index (tiles.h). It gives gemm.h's bits.
//
//   LDS   two stages of [rows][depth] and [columns][depth] (stage_layouts.h), then the bias and the output
//
// A step has one barrier, and no branch that depends on the layout. Step s is:
//
//   deliver    tile s, from registers to the stage that step s - 2 multiplied
//   fetch      tile s + 1, into the same registers
//   barrier
//   multiply   tile s
//
// On CDNA the first two have priority over other workgroups' waves, which multiply meanwhile. Elsewhere the
// fetch follows the barrier: RDNA's would wait for it, and a direct copy needs the other stage to be free.
#pragma once

#include "hip/arch/schedule.h"
#include "hip/conv1x1/aligned_loader.h"
#include "hip/conv1x1/gemm.h"

namespace hipattn::kernels {

template <class Tiling>
class PipelinedGemm {
  using Block = GemmBlock<Tiling>;
  using Product = MatrixProduct<Block::kType>;
  using Left = AlignedLoader<Tiling, kLeft>;
  using Right = AlignedLoader<Tiling, kRight>;

  static constexpr GemmTiles kTiles = Tiling::kTiles;
  static constexpr int kDepth = kTiles.depth;
  static constexpr int kLeftBytes = kTiles.slot_bytes(kLeft);
  static constexpr int kStageBytes = kLeftBytes + kTiles.slot_bytes(kRight);

 public:
  using Args = GemmArgs;
  static constexpr int kThreads = kTiles.threads;
  static constexpr int kWorkgroupsPerCu = kTiles.blocks_per_unit;
  static constexpr int kLdsBytes = kTiles.lds_bytes();

  static HIPATTN_DEVICE void run(const Args& args, unsigned index, char* lds) {
    const Block block(args, index);
    Left left(args.left, block.row, args.rows);
    Right right(args.right, block.column, args.columns);
    const auto left_tile = [&](int stage)
                               HIPATTN_LAMBDA { return typename Left::Tile{lds + stage * kStageBytes}; };
    const auto right_tile = [&](int stage) HIPATTN_LAMBDA {
      return typename Right::Tile{lds + stage * kStageBytes + kLeftBytes};
    };
    // The only branch of the loaders. None stands between two loads, where AMD's compiler would wait for the
    // first.
    int even_depth = 0;
    const auto find_tile = [&](int step) HIPATTN_LAMBDA {
      even_depth -= kDepth;
      if (!HIPATTN_RARELY(even_depth < kDepth)) return;
      if (step < block.steps) {
        const int depth = block.first_depth + step * kDepth;
        even_depth =
            min_of(left.locate(depth, block.depth_end - depth), right.locate(depth, block.depth_end - depth));
      } else {
        left.stop();
        right.stop();
      }
    };
    const auto fetch = [&](int stage) HIPATTN_LAMBDA {
      left.fetch(left_tile(stage));
      right.fetch(right_tile(stage));
    };

    find_tile(0);
    fetch(0);
    const auto bias = block.load_bias();

    Accumulator<Product, Block::kWaveRows, Block::kWaveColumns> sums{};
    float row_sum = 0;
    HIPATTN_NO_UNROLL
    for (int step = 0; step < block.steps; ++step) {
      const int stage = step & 1;
      find_tile(step + 1);
      set_priority<1>();
      left.deliver(left_tile(stage));
      right.deliver(right_tile(stage));
      if constexpr (is_cdna(kFamily)) fetch(stage ^ 1);
      set_priority<0>();
      workgroup_sync();
      if constexpr (!is_cdna(kFamily)) fetch(stage ^ 1);
      if (!HIPATTN_RARELY(!block.wave_has_output)) {
        Product::multiply(sums, left_tile(stage).rows_from(block.wave_row),
                          right_tile(stage).rows_from(block.wave_column));
      }
      if (HIPATTN_RARELY(block.sums_rows)) {
        if (block.sums_row())
          row_sum += Block::sum_of_row(left_tile(stage).rows_from(0), recomputed(thread_index()));
      }
    }

    wait_for_copies();
    workgroup_sync();
    block.stage_bias(bias, lds);
    block.store(sums, row_sum, lds);
  }
};

template <DType Type, int Size, int Variant>
struct PipelinedTiling {
  static constexpr GemmTiles kTiles =
      pipelined_gemm_tiles({kFamily, KernelPath::matrix, Type}, Size, Variant);
};

// No plan chooses it where there are no matrix units.
template <DType Type, KernelPath Path, int Size, int Variant>
struct PipelinedConv1x1
    : Choose<has_matrix_product(kFamily, Type), PipelinedGemm<PipelinedTiling<Type, Size, Variant>>,
             Conv1x1<Type, Path, Size, 0>> {};

}  // namespace hipattn::kernels
