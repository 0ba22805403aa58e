// Indexer scores on Hopper: indexer/scores.h's block and LDS, with these sums in place of HeadSums.
//
// A wave keeps its keys in registers, and a step is 64 heads, swizzled. Each product takes 16 keys from every
// wave of a group, and runs while the one before it is weighed.
#pragma once

#include "hip/hopper/group_product.h"
#include "hip/hopper/tiles.h"
#include "hip/indexer/scores.h"

namespace hipattn::kernels {

template <DType Type, int Depth, int Variant>
struct HopperIndexerShape : IndexerShape<Type, KernelPath::matrix, Depth, Variant> {
  static constexpr IndexerTiles kTiles = hopper_indexer_tiles(Type, Depth, Variant);
  static constexpr int kThreads = kTiles.threads();
  static constexpr int kKeys = kTiles.keys();
  static constexpr int kWaveKeys = kTiles.wave_keys;
  static_assert(kTiles.stages_at() % kSwizzleBytes == 0 && kTiles.stage_bytes() % kSwizzleBytes == 0);

  using Product = GroupProduct<Type>;
  using QueryTile = SwizzledTile<Type, kTiles.step_heads(), Depth>;
};

template <class Shape>
class GroupHeadSums : public KeyTotals<Shape> {
  using Product = typename Shape::Product;
  using Dots = Accumulator<Product, 16, Shape::QueryTile::kRows>;
  using KeyBlock = typename Product::template Registers<16, Shape::kStepDepth>;
  static constexpr int kBlocks = Shape::kWaveKeys / 16;

 public:
  HIPATTN_DEVICE explicit GroupHeadSums(char* /*scratch*/) {}

  // By the writers: in add_step, the fence would wait for the next stage's loads.
  static HIPATTN_DEVICE void show_stage() { acquire_for_wgmma(); }

  template <class Keys, class Heads>
  HIPATTN_DEVICE void add_step(const Keys& keys, const Heads& heads, const float* weights) {
    Dots dots[2];
    const auto start = [&](int block) HIPATTN_LAMBDA {
      const auto fragment = [&](int /*block*/, int span)
                                HIPATTN_LAMBDA { return keys.fragment[block][span]; };
      Product::template start<false>(dots[block % 2], KeyBlock::of(fragment), heads);
    };
    start(0);
    float own_weights[Dots::kColumnSlots];
    HIPATTN_UNROLL
    for (int c = 0; c < Dots::kColumnSlots; ++c) own_weights[c] = weights[Dots::column(c)];
    HIPATTN_UNROLL
    for (int block = 0; block < kBlocks; ++block) {
      Dots& due = dots[block % 2];
      if (block + 1 < kBlocks) {
        start(block + 1);
        Product::template wait<1>(due);
      } else {
        Product::template wait<0>(due);
      }
      due.for_each([&](float dot, int r, int c)
                       HIPATTN_LAMBDA { this->add(Dots::kRowSlots * block + r, own_weights[c], dot); });
    }
  }
};

template <class Shape>
using HopperScoreBlock = ScoreBlock<Shape, GroupHeadSums<Shape>>;

// Other NVIDIA targets of the same build get the ordinary kernel, which their plans don't name.
template <DType Type, KernelPath Path, int Depth, int Variant>
struct HopperIndexerScores : Choose<kHasWgmma, HopperScoreBlock<HopperIndexerShape<Type, Depth, Variant>>,
                                    IndexerScores<Type, Path, Depth, Variant>> {};

}  // namespace hipattn::kernels
