// The convolution's product on Hopper, for operands that need no gathering. It shares conv1x1/gemm.h's
// arguments and stores.
//
// A block stays on its multiprocessor and takes tile after tile of 128 rows x `Columns`. One group of waves
// loads, and runs ahead into the next tile while the other two, with 64 rows each, store theirs.
//
//   LDS    left [128, 64] and right [Columns, 64], `stages` times; transposed where the depth is not minor
//          each wave's rounded output [16, 64], and its bias for each column
//          two barriers for each stage
#pragma once

#include "hip/conv1x1/gemm.h"
#include "hip/hopper/gemm_operand.h"

namespace hipattn::kernels {

template <DType Type, int Columns>
class HopperGemm {
  using Product = GroupProduct<Type>;
  static constexpr HopperGemmTiles kTiles{Columns};
  using Left = SwizzledGemmOperand<Type, kHopperRows>;
  using Right = SwizzledGemmOperand<Type, Columns>;
  using Stages = Ring<Left::kBytes + Right::kBytes, kTiles.stages()>;
  using Sums = Accumulator<Product, 16, Columns>;

  // A wave stores its sums in parts.
  struct PartTiling {
    static constexpr GemmTiles kTiles = HopperGemmTiles{Columns}.as_gemm_tiles(Type);
  };
  static constexpr int kPartColumns = PartTiling::kTiles.wave_columns;
  static_assert(kTiles.wave_output_bytes() == 16 * PartTiling::kTiles.output_pitch() * element_bytes(Type));

 public:
  using Args = GemmArgs;
  static constexpr int kThreads = kHopperThreads;
  static constexpr int kBlocksPerUnit = 1;
  static constexpr int kLdsBytes = kTiles.lds_bytes();

  static HIPATTN_DEVICE void run(const Args& args, unsigned block, char* lds) {
    Stages stages(lds, lds + kLdsBytes - kHopperBarrierBytes);
    take_roles<72>(
        [&]() HIPATTN_LAMBDA {
          for_each_tile(args, block,
                        [&](int row, int column) HIPATTN_LAMBDA { load(args, stages, row, column); });
        },
        [&](int wave) HIPATTN_LAMBDA {
          char* own = lds + Stages::kBytes + wave * kTiles.wave_bytes();
          for_each_tile(args, block, [&](int row, int column) HIPATTN_LAMBDA {
            const Bias bias(args, row + 16 * wave, column);
            Sums sums{};
            multiply(args, stages, 16 * wave, row + wave / kGroupWaves * 64 < args.rows, sums);
            if (row + 16 * wave >= args.rows) return;
            bias.add_to(sums, reinterpret_cast<float*>(own + kTiles.wave_output_bytes()));
            store(args, sums, row + 16 * wave, column, own);
          });
        },
        stages);
  }

 private:
  // A wave's bias, which loads during the products.
  class Bias {
   public:
    HIPATTN_DEVICE Bias(const Args& args, int row, int column) : index_(args.bias_index) {
      const auto bias_at = [&](int channel, int channels) HIPATTN_LAMBDA {
        return static_cast<const Element<Type>*>(args.bias)[min_of(channel, channels - 1) * args.bias_stride];
      };
      if (index_ == Index::outer) {
        HIPATTN_UNROLL
        for (int r = 0; r < Sums::kRowSlots; ++r) held_[r] = bias_at(row + Sums::row(r), args.rows);
      } else if (index_ == Index::inner) {
        HIPATTN_UNROLL
        for (int i = 0; i < kInLane; ++i)
          held_[i] = bias_at(column + i * kWaveSize + lane_index(), args.columns);
      }
    }

    // All at once: between stores to LDS, each read of it would wait for the store before.
    HIPATTN_DEVICE void add_to(Sums& sums, float* lds) const {
      if (index_ == Index::outer) {
        sums.for_each([&](float& sum, int r, int) HIPATTN_LAMBDA { sum += to_float<Type>(held_[r]); });
      } else if (index_ == Index::inner) {
        HIPATTN_UNROLL
        for (int i = 0; i < kInLane; ++i) lds[i * kWaveSize + lane_index()] = to_float<Type>(held_[i]);
        wave_sync();
        HIPATTN_UNROLL
        for (int c = 0; c < Sums::kColumnSlots; c += 2) {
          const auto pair =
              Run<DType::f32, 2>::load(reinterpret_cast<const uint32_t*>(lds) + Sums::column(c));
          HIPATTN_UNROLL
          for (int i = 0; i < 4; ++i) sums.at[i / 2][c + i % 2] += bit_cast<float>(pair.word[i % 2]);
        }
      }
    }

   private:
    static constexpr int kInLane = Columns / kWaveSize;
    Index index_;
    uint32_t held_[kInLane] = {};
  };

  template <class Work>
  static HIPATTN_DEVICE void for_each_tile(const Args& args, unsigned block, const Work& work) {
    const auto count = static_cast<unsigned>(args.fast_tiles.value * args.slow_tiles.value);
    HIPATTN_NO_UNROLL
    for (unsigned tile = block; tile < count; tile += block_count()) {
      auto slow = static_cast<int>(tile);
      const int fast = args.fast_tiles.take_from(slow);
      work((args.rows_are_fast ? fast : slow) * kHopperRows, (args.rows_are_fast ? slow : fast) * Columns);
    }
  }

  static HIPATTN_DEVICE void load(const Args& args, Stages& stages, int row, int column) {
    const Left left(args.left, row, args.rows);
    const Right right(args.right, column, args.columns);
    HIPATTN_NO_UNROLL
    for (int depth = 0; depth < args.depth; depth += kHopperGemmDepth) {
      stages.fill([&](char* slot) HIPATTN_LAMBDA {
        left.begin_load(slot, depth, args.depth);
        right.begin_load(slot + Left::kBytes, depth, args.depth);
      });
    }
  }

  // While one group waits for its product, the other's runs.
  static HIPATTN_DEVICE void multiply(const Args& args, Stages& stages, int first_row, bool group_has_rows,
                                      Sums& sums) {
    HIPATTN_NO_UNROLL
    for (int depth = 0; depth < args.depth; depth += kHopperGemmDepth) {
      char* slot = stages.await();
      if (group_has_rows) {
        acquire_for_wgmma();
        Left::read(args.left, slot, first_row, [&](const auto& rows) HIPATTN_LAMBDA {
          Right::read(args.right, slot + Left::kBytes, 0,
                      [&](const auto& columns) HIPATTN_LAMBDA { Product::multiply(sums, rows, columns); });
        });
      }
      stages.release();
    }
  }

  static HIPATTN_DEVICE void store(const Args& args, const Sums& sums, int row, int column, char* lds) {
    using Part = Accumulator<Product, 16, kPartColumns>;
    HIPATTN_UNROLL
    for (int first = 0; first < Columns; first += kPartColumns) {
      if (column + first >= args.columns) break;
      Part part;
      part.for_each([&](float& sum, int r, int c)
                        HIPATTN_LAMBDA { sum = sums.at[r][first / Product::kLanesPerRow + c]; });
      GemmOutput<PartTiling>(args, row, column + first)
          .store(part, lds, 0, [](float sum, int, int) HIPATTN_LAMBDA { return sum; });
    }
  }
};

// Other NVIDIA targets of the same build get the ordinary kernel, which their plans don't name.
template <DType Type, KernelPath Path, int Columns, int>
struct HopperConv1x1 : Choose<kHasWgmma, HopperGemm<Type, Columns>, Conv1x1<Type, Path, kSmallTile, 0>> {};

}  // namespace hipattn::kernels
