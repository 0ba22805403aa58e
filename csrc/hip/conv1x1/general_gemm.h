// The GEMM's general main loop, for any type and layout. `Size` is the rows of a tile, and `Variant` holds
// the operands that are gathered (tiles.h).
//
//   LDS   stages of the left operand    [rows][depth]      } then the epilogue's (epilogue.h)
//         stages of the right operand   [columns][depth]   }
#pragma once

#include "hip/conv1x1/epilogue.h"
#include "hip/conv1x1/strided_loader.h"
#include "hip/conv1x1/two_level_accumulator.h"

namespace hipattn::kernels {

template <class Config>
class GeneralGemm : public Config {
  static constexpr int kDepth = Config::kDepth;
  static constexpr int kStages = Config::kStages;
  static constexpr int kRightOffset = kStages * Config::kTiles.tile_bytes(kLeft);
  // A scalar product is slow enough that a long last step should stop early.
  static constexpr int kProductDepth = Config::kTiles.kind.is_matrix() ? kDepth : min_of(kDepth, 32);
  static_assert(kStages == 2 || (kStages == 1 && !Config::kTiles.copies_directly(kLeft)));

 public:
  static HIPATTN_DEVICE void run(const GemmArgs& args, unsigned index, char* lds) {
    const GemmWorkgroup<Config> workgroup(args, index);
    const int steps = workgroup.steps, first_depth = workgroup.first_depth, depth_end = workgroup.depth_end;
    StridedLoader<Config, kLeft> left(args.left, lds, workgroup.tile.row, args.rows, first_depth, depth_end);
    StridedLoader<Config, kRight> right(args.right, lds + kRightOffset, workgroup.tile.column, args.columns,
                                        first_depth, depth_end);
    const auto fetch = [&](int step) HIPATTN_LAMBDA {
      // AMD's loads must not stand under a branch. Past the end they read the operand's first element.
      if (kCopiesDirectly && step == steps) return;
      right.fetch(step & (kStages - 1));
      left.fetch(step & (kStages - 1));
    };
    if (steps > 0) fetch(0);
    const GemmEpilogue<Config> epilogue(workgroup);

    TwoLevelAccumulator<typename Config::Product, Config::kWaveRows, Config::kWaveColumns> accumulator;
    float row_sum = 0;
    HIPATTN_NO_UNROLL
    for (int step = 0; step < steps; ++step) {
      const int stage = step & (kStages - 1);
      if constexpr (kStages == 1) workgroup_sync();
      right.deliver(stage);
      left.deliver(stage);
      wait_for_copies();
      workgroup_sync();
      fetch(step + 1);
      if (workgroup.wave_has_output()) {
        HIPATTN_NO_UNROLL
        for (int depth = 0; depth < kDepth; depth += kProductDepth) {
          if (depth > 0 && first_depth + step * kDepth + depth >= depth_end) break;
          left.template read<kProductDepth>(
              stage, workgroup.wave_row, depth, [&](const auto& rows) HIPATTN_LAMBDA {
                right.template read<kProductDepth>(
                    stage, workgroup.wave_column, depth, [&](const auto& columns) HIPATTN_LAMBDA {
                      accumulator.add_step(step * (kDepth / kProductDepth) + depth / kProductDepth, rows,
                                           columns);
                    });
              });
        }
      }
      if (workgroup.sums_row()) {
        left.read(stage, thread_index(), 0,
                  [&](const auto& rows) HIPATTN_LAMBDA { row_sum += workgroup.sum_of_row(rows, 0); });
      }
    }
    epilogue.store(accumulator.finish(), row_sum, lds);
  }
};

template <DType Type, KernelPath Path, int Size, int Variant>
struct Conv1x1 : GeneralGemm<GemmConfig<Type, Path, Size, Variant, false>> {};

}  // namespace hipattn::kernels
