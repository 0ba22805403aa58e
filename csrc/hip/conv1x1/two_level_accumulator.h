// One wavefront's accumulator. In fp32, recent steps are summed apart and then added to a total, so that
// rounding errors don't pile up over many channels.
#pragma once

#include "hip/tile/product.h"

namespace hipattn::kernels {

template <class Product, int Rows, int Columns>
class TwoLevelAccumulator {
  static constexpr bool kSumsApart = Product::kKind.dtype == DType::f32;
  static constexpr int kDepthApart = 64;

 public:
  using Sums = Accumulator<Product, Rows, Columns>;

  template <class Left, class Right>
  HIPATTN_DEVICE void add_step(int step, const Left& left, const Right& right) {
    Product::multiply(recent_, left, right);
    if (kSumsApart && (step + 1) % ceil_div(kDepthApart, Left::kDepth) == 0) {
      recent_.for_each([&](float& sum, int r, int c) HIPATTN_LAMBDA {
        total_.at[r][c] += sum;
        sum = 0;
      });
    }
  }

  // Call it once, after the last step.
  HIPATTN_DEVICE Sums& finish() {
    if constexpr (kSumsApart) {
      recent_.for_each([&](float& sum, int r, int c) HIPATTN_LAMBDA { sum += total_.at[r][c]; });
    }
    return recent_;
  }

 private:
  Sums recent_{};
  Sums total_{};
};

}  // namespace hipattn::kernels
