// The convolution's product on Hopper. It takes conv1x1/args.h's arguments, always with the pixels as rows.
//
// A persistent workgroup takes tile after tile of 128 pixels x `Width` filters. Two warpgroups load steps of
// the depth in turn. They run ahead into the next tile while the other two, with 64 pixels each, store
// theirs.
//
//   LDS    each consumer warpgroup's biases, and two barriers for each stage
//          pixels [128, 64] for each stage
//          weights [Width, 64] for each stage, or for each step of the depth if the workgroup keeps them all
//          each consumer warpgroup's rounded output: a part [64, 64], or all its rows, padded
#pragma once

#include "hip/conv1x1/general_gemm.h"
#include "hopper/conv1x1/images.h"
#include "hopper/conv1x1/strided_writer.h"

namespace hipattn::kernels {

template <DType Type, int Width, int Variant>
class HopperGemm {
  using Product = WarpgroupProduct<Type>;
  static constexpr int kProducerGroups = 2;
  static constexpr int kShortStep = 16;  // so that a few more channels don't cost a whole step
  static constexpr bool kGathers = Variant == kLeft;
  static constexpr bool kByImages = Variant == kWholeImages;
  using Pixels =
      Choose<kByImages, ImagePixels<Type>, Choose<kGathers, GatheredPixels<Type>, CopiedPixels<Type>>>;
  using Writer = Choose<kByImages, ImageWriter<Type>, StridedWriter<Type>>;
  using Output = GroupOutput<Type, Width>;
  using Sums = typename Output::Sums;
  using ExtraSums = typename Output::ExtraSums;

  static constexpr int kBarrierOffset = kConsumerGroups * Output::kBiasBytes;
  static_assert(kBarrierOffset + kMostGemmStages * StageBarriers::kStageBytes <= kGemmSlotsOffset);

  // A producer and a consumer thread share 256 registers. A gathering one holds a whole step.
  static constexpr int kProducerRegisters = kByImages ? 56 : !kGathers ? 72 : Width == 256 ? 80 : 96;

 public:
  using Args = HopperGemmArgs;
  static constexpr int kThreads = kHopperGemmThreads;
  static_assert(kThreads == (kProducerGroups + kConsumerGroups) * kGroupThreads);
  static constexpr int kWorkgroupsPerCu = 1;

  static HIPATTN_DEVICE void run(const Args& args, unsigned workgroup, char* lds) {
    StageBarriers stages(lds + kBarrierOffset, args.plan.stages);
    if (const int stage = wave_index(); stage < kMostGemmStages && lane_index() == 0)
      stages.initialize_stage(stage, kGroupWaves, kConsumerGroups);
    workgroup_sync();
    const int group = wave_index() / kGroupWaves;
    if (group < kProducerGroups) {
      lower_registers_to<kProducerRegisters>();
      load(args, workgroup, stages, lds, group);
    } else {
      raise_registers_to<256 - kProducerRegisters>();
      compute(args, workgroup, stages, lds, group - kProducerGroups);
    }
  }

 private:
  template <int Depth>
  struct Length {};

  struct Tile {
    int first_pixel, first_filter, filters;
    bool is_first;
  };

  static HIPATTN_DEVICE int group_pixels(const Args& args) {
    return kByImages ? args.plan.group_pixels : kGroupPixels;
  }

  template <class Work>
  static HIPATTN_DEVICE void for_each_tile(const Args& args, unsigned workgroup, const Work& work) {
    const auto count = static_cast<unsigned>(args.fast_tiles.value * args.slow_tiles.value);
    const int last_filter_tile = (args.rows_are_fast ? args.slow_tiles : args.fast_tiles).value - 1;
    HIPATTN_NO_UNROLL
    for (unsigned tile = workgroup; tile < count; tile += block_count()) {
      auto slow = static_cast<int>(tile);
      const int fast = args.fast_tiles.take_from(slow);
      const int filter_tile = args.rows_are_fast ? slow : fast;
      work(Tile{
          (args.rows_are_fast ? fast : slow) * kConsumerGroups * group_pixels(args), filter_tile * Width,
          filter_tile == last_filter_tile ? args.columns - filter_tile * Width : Width, tile == workgroup});
    }
  }

  static HIPATTN_DEVICE char* pixel_slot(char* lds, int stage) {
    return lds + kGemmSlotsOffset + stage * kPixelSlotBytes;
  }
  static HIPATTN_DEVICE char* weight_slot(const HopperGemmPlan& plan, char* lds, int stage, int depth) {
    const int slot = plan.keeps_weights ? static_cast<unsigned>(depth) / kGemmStepDepth : stage;
    return pixel_slot(lds, plan.stages) + slot * plan.weight_slot_bytes;
  }

  static HIPATTN_DEVICE void load(const Args& args, unsigned workgroup, StageBarriers& stages, char* lds,
                                  int group) {
    unsigned turn = group;
    for_each_tile(args, workgroup, [&](const Tile& tile) HIPATTN_LAMBDA {
      const Pixels pixels(args, tile.first_pixel);
      const CopiedWeights<Type, Width> weights(args, tile.first_filter, tile.filters);
      HIPATTN_NO_UNROLL
      for (int depth = 0; depth < args.depth; depth += kGemmStepDepth, stages.advance()) {
        if (turn++ % kProducerGroups != 0) continue;
        stages.fill_stage([&](int stage) HIPATTN_LAMBDA {
          if (!kGathers) pixels.load(pixel_slot(lds, stage), depth);
          if (tile.is_first || !args.plan.keeps_weights) {
            weights.load(weight_slot(args.plan, lds, stage, depth), depth);
          }
          // A gather waits for its loads, so it comes last.
          if (kGathers) pixels.load(pixel_slot(lds, stage), depth);
        });
      }
    });
    wait_for_copies();
  }

  static HIPATTN_DEVICE void compute(const Args& args, unsigned workgroup, StageBarriers& stages, char* lds,
                                     int group) {
    for_each_tile(args, workgroup, [&](const Tile& tile) HIPATTN_LAMBDA {
      const int first_pixel = tile.first_pixel + group * group_pixels(args);
      const bool has_pixels = first_pixel < args.rows;
      const Output output(args, lds, group, tile.first_filter, tile.filters);
      Sums sums{};
      ExtraSums extra{};
      // While one group waits for its product, the other's runs.
      const auto step = [&](auto length, int depth) HIPATTN_LAMBDA {
        const int stage = stages.await_stage();
        if (has_pixels) {
          fence_async_proxy();
          Pixels::read(args, pixel_slot(lds, stage), group, [&](const auto& pixels) HIPATTN_LAMBDA {
            multiply(length, args, sums, extra, pixels, weight_slot(args.plan, lds, stage, depth),
                     tile.filters);
          });
        }
        stages.release();
      };
      int depth = 0;
      HIPATTN_NO_UNROLL
      for (; depth < args.depth - kShortStep; depth += kGemmStepDepth) step(Length<kGemmStepDepth>{}, depth);
      if (HIPATTN_RARELY(depth < args.depth)) step(Length<kShortStep>{}, depth);
      if (!has_pixels) return;
      char* staged = lds + args.plan.output_offset;
      if (Variant == 0 && args.plan.output_row_bytes > 0) {
        output.store_rows(args, sums, extra, staged, first_pixel, tile.first_filter);
      } else {
        output.store_in_parts(sums, extra,
                              Writer(args, staged + group * kPartBytes, first_pixel, tile.first_filter));
      }
    });
    if (Variant == 0) wait_for_bulk_stores();
  }

  template <int Depth, class Left>
  static HIPATTN_DEVICE void multiply(Length<Depth> /*step*/, const Args& args, Sums& sums, ExtraSums& extra,
                                      const Left& pixels, char* weights, int filters) {
    const RowMajorStep<Type, Width> row_major(weights);
    if (args.right.minor != Index::inner) {
      Product::template start<true, Depth>(sums, pixels, TransposedStep<Type, Width>(weights).columns_from());
      Product::template wait<0>(sums);
    } else if (filters <= Width) {
      Product::template start<true, Depth>(sums, pixels, row_major.rows_from());
      Product::template wait<0>(sums);
    } else {
      Product::template start<true, Depth>(sums, pixels, row_major.rows_from());
      Product::template start<true, Depth>(extra, pixels, row_major.rows_from(Width));
      Product::template wait<0>(sums, extra);
    }
  }
};

template <DType Type, KernelPath Path, int Width, int Variant>
struct HopperConv1x1
    : Choose<kHasWgmma, HopperGemm<Type, Width, Variant>, Conv1x1<Type, Path, kSmallTile, 0>> {
  using Args = HopperGemmArgs;
};

}  // namespace hipattn::kernels
