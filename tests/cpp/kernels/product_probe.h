// A kernel that puts each of a family's primitives to work on small matrices. `Variant` is a ProbeForm.
//
// Two waves of 32 rows compute first = left x right^T, its row maxima, and second = first x right.
//
//   LDS   right [64, 64], upright and transposed where the family needs both
//         left [64, 64], unless it stays in registers, and then the scratch for `first`
#pragma once

#include "hip/tile/resident_operand.h"
#include "kernels/product_probe_args.h"

namespace hipattn::kernels {

template <DType Type, KernelPath Path, int, int Variant>
struct ProductProbe {
  using Args = ProbeArgs;
  using Product = TileProduct<Type, Path>;
  static constexpr int kThreads = 2 * kWaveSize;
  static constexpr int kWorkgroupsPerCu = 1;

  static HIPATTN_DEVICE void run(const Args& args, unsigned /*workgroup*/, char* lds) {
    using Square = LdsTile<Product, kProbeSize, kProbeSize, Sum::over_either>;
    const Square right(lds);
    char* const left_lds = lds + Square::kBytes;
    load(right, args, args.right);

    Accumulator<Product, 32, kProbeSize> first{};
    if constexpr (Variant == kResidentLeft) {
      ResidentOperand<Product, 2, 32, kProbeSize> left(left_lds);
      left.begin(source(args, args.left));
      left.finish();
      workgroup_sync();
      Product::multiply(first, left.operand(), right.rows_from());
    } else {
      const LdsTile<Product, kProbeSize, kProbeSize, Sum::over_rows> left(left_lds);
      load(left, args, args.left);
      workgroup_sync();
      Product::multiply(first, Product::template hold<32>(left.columns_from(32 * wave_index())),
                        right.rows_from());
    }
    workgroup_sync();

    Accumulator<Product, 32, kProbeSize> second{};
    Product::multiply(second, Product::as_operand(first, left_lds), right.columns_from());
    store<Type>(first, args.first);
    store<DType::f32>(second, args.second);
    float* const row_max = args.row_max + 32 * wave_index();
    HIPATTN_UNROLL
    for (int r = 0; r < first.kRowSlots; ++r) {
      float max = -kInfinity;
      for (const float value : first.at[r]) max = larger(max, value);
      max = first.reduce_row(max, Larger{});
      if (first.leads_row()) row_max[first.row(r)] = max;
    }
  }

 private:
  static HIPATTN_DEVICE auto source(const Args& args, const void* data) {
    return tile_source<Type>(
        [&args, data](int row)
            HIPATTN_LAMBDA { return static_cast<const Element<Type>*>(data) + row * args.columns; },
        args.rows, args.columns, 1, args.access);
  }

  template <class Tile>
  static HIPATTN_DEVICE void load(const Tile& tile, const Args& args, const void* data) {
    TileLoader<Tile, kThreads> loader;
    loader.begin(tile, source(args, data));
    loader.finish(tile);
  }

  template <DType Out, class Sums>
  static HIPATTN_DEVICE void store(const Sums& sums, void* data) {
    const int first_row = 32 * wave_index();
    sums.template emit<Out>([&](int r, int column, const auto& run) HIPATTN_LAMBDA {
      run.store(static_cast<Element<Out>*>(data) + (first_row + Sums::row(r)) * kProbeSize + column);
    });
  }
};

}  // namespace hipattn::kernels
