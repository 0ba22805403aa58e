// The product's plain main loop, for any type and layout. `Size` is the rows of a tile, and `Variant` holds
// the operands that are gathered (tiles.h).
//
//   LDS   bias of each row and of each column   fp32
//         slots of the left operand             [rows][depth]        } then each wave's rounded
//         slots of the right operand            [columns][depth]     } output (output.h)
#pragma once

#include "hip/conv1x1/gemm_block.h"
#include "hip/conv1x1/operand_loader.h"
#include "hip/conv1x1/wave_sums.h"

namespace hipattn::kernels {

template <class Tiling>
class TiledGemm {
  using Block = GemmBlock<Tiling>;
  static constexpr GemmTiles kTiles = Tiling::kTiles;
  static constexpr int kDepth = kTiles.depth;
  static constexpr int kProductDepth = kTiles.product_depth();
  static constexpr int kStages = kTiles.stages;
  static constexpr int kLeftOffset = kTiles.bias_bytes();
  static constexpr int kRightOffset = kLeftOffset + kTiles.operand_bytes(kLeft);

  using Sums = WaveSums<TileProduct<Block::kType, kTiles.kind.path>, Block::kWaveRows, Block::kWaveColumns>;
  using Left = OperandLoader<Tiling, kLeft>;
  using Right = OperandLoader<Tiling, kRight>;
  static constexpr int kStepsAhead = max_of(Left::kStepsAhead, Right::kStepsAhead);

 public:
  using Args = GemmArgs;
  static constexpr int kThreads = kTiles.threads;
  static constexpr int kWorkgroupsPerCu = kTiles.blocks_per_unit;
  static constexpr int kLdsBytes = kTiles.lds_bytes();

  static HIPATTN_DEVICE void run(const Args& args, unsigned index, char* lds) {
    const Block block(args, index);
    const int steps = block.steps;
    Left left(args.left, lds + kLeftOffset, block.row, args.rows, block.first_depth, block.depth_end);
    Right right(args.right, lds + kRightOffset, block.column, args.columns, block.first_depth,
                block.depth_end);
    const auto fetch = [&](int step) HIPATTN_LAMBDA {
      fetch_ahead(right, step, steps);
      fetch_ahead(left, step, steps);
      close_copy_group();
    };
    HIPATTN_NO_UNROLL
    for (int step = -kStepsAhead; step < 0 && steps > 0; ++step) fetch(step);
    block.stage_bias(block.load_bias(), lds);

    Sums wave_sums;
    float row_sum = 0;
    HIPATTN_NO_UNROLL
    for (int step = 0; step < steps; ++step) {
      if constexpr (kStages == 1) workgroup_sync();
      right.deliver(slot_of<Right>(step));
      left.deliver(slot_of<Left>(step));
      wait_for_copy_groups<kStepsAhead - 1>();
      workgroup_sync();
      fetch(step);
      if (block.wave_has_output) {
        HIPATTN_NO_UNROLL
        for (int depth = 0; depth < kDepth; depth += kProductDepth) {
          if (depth > 0 && block.first_depth + step * kDepth + depth >= block.depth_end) break;
          left.template read<kProductDepth>(
              slot_of<Left>(step), block.wave_row, depth, [&](const auto& rows) HIPATTN_LAMBDA {
                right.template read<kProductDepth>(
                    slot_of<Right>(step), block.wave_column, depth, [&](const auto& columns) HIPATTN_LAMBDA {
                      wave_sums.add_step(step * (kDepth / kProductDepth) + depth / kProductDepth, rows,
                                         columns);
                    });
              });
        }
      }
      if (block.sums_row()) {
        left.read(slot_of<Left>(step), thread_index(), 0,
                  [&](const auto& rows) HIPATTN_LAMBDA { row_sum += Block::sum_of_row(rows, 0); });
      }
    }
    block.store(wave_sums.finish(), row_sum, lds);
  }

 private:
  template <class Loader>
  static HIPATTN_DEVICE int slot_of(int step) {
    return static_cast<int>(static_cast<unsigned>(step) % Loader::kSlots);
  }

  template <class Loader>
  static HIPATTN_DEVICE void fetch_ahead(Loader& loader, int step, int steps) {
    const int ahead = step + Loader::kStepsAhead;
    // AMD's loads must not stand under a branch. Past the end they read the operand's first element.
    if (ahead >= 0 && (ahead < steps || !kCopiesDirectly)) loader.fetch(slot_of<Loader>(ahead));
  }
};

template <DType Type, KernelPath Path, int Size, int Variant>
struct ListedTiling {
  static constexpr GemmTiles kTiles = gemm_tiles({kFamily, Path, Type}, Size, Variant);
};

template <DType Type, KernelPath Path, int Size, int Variant>
struct Conv1x1 : TiledGemm<ListedTiling<Type, Path, Size, Variant>> {};

}  // namespace hipattn::kernels
