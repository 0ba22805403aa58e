// A matrix product in stages, for a pipeline that has other work to put between them:
//
//   StagedProduct<Product, Tile, Right, Ahead> product(right);   // starts the first reads from LDS
//   ...
//   product.add_to(tile, left, after_reads);              // `left` is in registers
//
// `after_reads()` runs when all of `right` has been read, before the last matrix instructions. A barrier
// there lets other wavefronts start their reads under those. The sums have the bits of Product::multiply.
#pragma once

#include "hip/tile/product.h"

namespace hipattn::kernels {

// `Ahead` fragments are on their way from LDS while one is multiplied.
template <class Product, class Tile, class Right, int Ahead>
class StagedProduct {
  using Atom = typename Product::Atom;
  static constexpr int kSpans = Tile::kColumns / Product::kSpan;
  static constexpr int kFragments = Right::kDepth / Product::kSpan * kSpans;
  static constexpr int kAhead = min_of(Ahead, kFragments - 1);
  // gfx90a searches fp16 operands for subnormals as it reads them.
  static constexpr bool kIsStaged = !Product::kKind.flushes_subnormals();

 public:
  HIPATTN_DEVICE explicit StagedProduct(const Right& right) : right_(right) {
    if constexpr (kIsStaged && kAhead > 0) {
      HIPATTN_UNROLL
      for (int index = 0; index < kAhead; ++index) read(index);
    }
  }

  template <class Left, class Work>
  HIPATTN_DEVICE void add_to(Tile& tile, const Left& left, const Work& after_reads) {
    if constexpr (kIsStaged) {
      HIPATTN_UNROLL
      for (int index = 0; index < kFragments; ++index) {
        if (index + kAhead < kFragments) read(index + kAhead);
        Atom::keep_order();
        if (index == kFragments - 1) after_reads();
        HIPATTN_UNROLL
        for (int block = 0; block < Tile::kRows / 16; ++block)
          Atom::multiply(tile, block, index % kSpans, left.fragment[block][index / kSpans],
                         fragments_[index % (kAhead + 1)]);
        Atom::keep_order();
      }
      Atom::complete(tile);
    } else {
      Product::multiply(tile, left, right_);
      after_reads();
    }
  }

 private:
  HIPATTN_DEVICE void read(int index) {
    fragments_[index % (kAhead + 1)] =
        Atom::read_right(right_, index % kSpans * Product::kSpan, index / kSpans * Product::kSpan);
  }

  Right right_;
  typename Atom::Right fragments_[kAhead + 1] = {};
};

}  // namespace hipattn::kernels
