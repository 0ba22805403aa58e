// A wavefront's rows of dQ, or of dK and dV, while backward sums them.
#pragma once

#include "hip/attention/backward_args.h"
#include "hip/attention/half_scaling.h"
#include "hip/attention/softmax.h"
#include "hip/tile/placed_afresh.h"
#include "hip/tile/store_rows.h"

namespace hipattn::kernels {

template <DType Type, class Scores, class Tile, bool OwnsKeys, bool GradOutIsScaled>
struct GradientSums {
  using Sums = PlacedAfresh<Tile>;

  Sums first{};   // dQ or dK
  Sums second{};  // dV
  RowScales<Scores, Type == DType::f16> first_scales;
  RowScales<Scores, GradOutIsScaled> second_scales;

  // Finishes the sums, for the rows of `owned` from `first_row`. Calls `use(sums, gradient, its columns)`.
  // A wavefront may hold only the first or the second.
  template <bool First = true, bool Second = true, class Owned, class Use>
  HIPATTN_DEVICE void for_each_result(const BackwardArgs& args, const Owned& owned, int first_row,
                                      const Use& use) {
    const auto finish = [&](Sums& sums, const auto& scales, float factor, const HeadsView& view, int columns)
                            HIPATTN_LAMBDA {
                              HIPATTN_UNROLL
                              for (int r = 0; r < Sums::kRowSlots; ++r) {
                                const bool is_real = first_row + Sums::row(r) < owned.real_rows();
                                const float row_factor = scales.undo(r) * kInverseWeightScale<Type> * factor;
                                HIPATTN_UNROLL
                                for (float& sum : sums.at[r]) sum = is_real ? sum * row_factor : 0;
                              }
                              use(sums, view, columns);
                            };
    const AttentionArgs& inputs = args.inputs;
    if constexpr (First)
      finish(first, first_scales, inputs.scale, OwnsKeys ? args.grad_k : args.grad_q, inputs.head_size);
    if constexpr (Second && OwnsKeys)
      finish(second, second_scales, inputs.dropout.keep_scale, args.grad_v, inputs.value_size);
  }

  // To the columns from `column`.
  template <bool First = true, bool Second = true, class Owned>
  HIPATTN_DEVICE void store(const BackwardArgs& args, const Owned& owned, int first_row, int column) {
    for_each_result<First, Second>(
        args, owned, first_row, [&](const Sums& sums, const HeadsView& view, int columns) HIPATTN_LAMBDA {
          store_rows<Type>(sums, view.data, owned.written_rows() - first_row, columns - column,
                           view.access == Access::chunks, [&](int row) HIPATTN_LAMBDA {
                             return owned.offset_in(view, first_row + row) + column;
                           });
        });
  }
};

}  // namespace hipattn::kernels
