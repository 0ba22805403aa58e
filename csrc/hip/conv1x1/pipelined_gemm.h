// The GEMM's pipelined main loop, for 16-bit operands whose layout is known at compile time. `Size` is the
// rows of a tile, and tiles.h explains `Variant`. It gives general_gemm.h's bits.
//
//   LDS   two stages of [rows][depth] and [columns][depth] (stage_layouts.h). The epilogue borrows the stage
//   that was multiplied last.
//
// A step has one barrier, and no branch that depends on the layout. Step s is:
//
//   deliver    step s, from registers to the stage that step s - 2 multiplied
//   fetch      step s + 1, into the same registers
//   barrier
//   multiply   step s
//
// On CDNA the first two have priority over other workgroups' wavefronts, which multiply meanwhile. Elsewhere
// the fetch follows the barrier: RDNA's would wait for it, and a direct copy needs its stage to be free.
//
// A persistent workgroup takes several tiles of pixels. The loaders run on from one into the next, so their
// latency hides behind the epilogue.
#pragma once

#include "hip/arch/schedule.h"
#include "hip/conv1x1/aligned_loader.h"
#include "hip/conv1x1/gather_loader.h"
#include "hip/conv1x1/general_gemm.h"

namespace hipattn::kernels {

template <class Config>
class PipelinedGemm : public Config {
  using Left = AlignedLoader<Config, kLeft>;
  using Right = Choose<Config::kTiles.gathers(kRight), GatherLoader<Config>, AlignedLoader<Config, kRight>>;
  static constexpr int kDepth = Config::kDepth;
  static constexpr int kStageBytes = Config::kTiles.stage_bytes();
  static constexpr int kLeftBytes = Config::kTiles.tile_bytes(kLeft);
  static_assert(Config::kStages == 2);

 public:
  static HIPATTN_DEVICE void run(const GemmArgs& args, unsigned index, char* lds) {
    GemmWorkgroup<Config> workgroup(args, index);
    Left left(args.left, args.rows);
    Right right(args.right, args.columns);

    // The step that the loaders fetch next, and how much of the depth their offsets still serve.
    TileCorner next_tile = workgroup.tile;
    int next_depth = workgroup.first_depth - kDepth;
    int located_depth = 0;
    // This is the loaders' only branch. None stands between two loads, where AMD's compiler would wait for
    // the first.
    const auto seek = [&]() HIPATTN_LAMBDA {
      next_depth += kDepth;
      located_depth -= kDepth;
      if (!HIPATTN_RARELY(located_depth < kDepth)) return;
      if (next_depth >= workgroup.depth_end && next_tile.advance(reread(args))) next_depth = 0;
      if (const int depth_left = workgroup.depth_end - next_depth; depth_left > 0) {
        located_depth = uniform(min_of(left.locate(next_tile.row, next_depth, depth_left),
                                       right.locate(next_tile.column, next_depth, depth_left)));
      } else {
        left.stop();
        right.stop();
      }
    };
    const auto fetch = [&](char* stage) HIPATTN_LAMBDA {
      left.fetch(stage);
      right.fetch(stage + kLeftBytes);
    };

    seek();
    fetch(lds);
    const GemmEpilogue<Config> epilogue(workgroup);

    int stage_offset = kStageBytes;
    do {
      typename Config::Sums sums{};
      float row_sum = 0;
      const bool wave_has_output = workgroup.wave_has_output();
      HIPATTN_NO_UNROLL
      for (int step = 0; step < workgroup.steps; ++step) {
        char* next_stage = lds + stage_offset;
        stage_offset ^= kStageBytes;
        char* stage = lds + stage_offset;
        seek();
        set_priority<1>();
        left.deliver(stage);
        right.deliver(stage + kLeftBytes);
        wait_for_copies();
        if constexpr (is_cdna(kFamily)) fetch(next_stage);
        set_priority<0>();
        workgroup_sync();
        if constexpr (!is_cdna(kFamily)) fetch(next_stage);
        if (!HIPATTN_RARELY(!wave_has_output)) {
          Config::Product::multiply(sums, left.tile(stage).rows_from(workgroup.wave_row),
                                    right.tile(stage + kLeftBytes).rows_from(workgroup.wave_column));
        }
        if (Config::kTiles.takes_partials() && HIPATTN_RARELY(workgroup.sums_rows) && workgroup.sums_row()) {
          row_sum += workgroup.sum_of_row(left.tile(stage), recomputed(thread_index()));
        }
      }
      epilogue.store(sums, row_sum, lds + stage_offset);
    } while (workgroup.tile.advance(reread(args)));
    wait_for_copies();
  }
};

// No plan chooses it where there are no matrix units.
template <DType Type, KernelPath Path, int Size, int Variant>
struct PipelinedConv1x1
    : Choose<has_matrix_product(kFamily, Type), PipelinedGemm<GemmConfig<Type, Path, Size, Variant, true>>,
             Conv1x1<Type, Path, Size, 0>> {};

}  // namespace hipattn::kernels
