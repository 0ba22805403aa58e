// The first backward kernel: each query row's RowTerms. `Variant` is 1 where it also scales dO
// (backward_args.h).
//
// 8 lanes take a row, a chunk each at a time. It uses no LDS.
#pragma once

#include "hip/attention/backward_tiles.h"
#include "hip/attention/half_scaling.h"
#include "hip/attention/row_terms_args.h"
#include "hip/tile/tile_source.h"

namespace hipattn::kernels {

template <DType Type, KernelPath, int, int Variant>
struct AttentionRowTerms {
  using Args = RowTermsArgs;
  static constexpr int kThreads = kRowTermThreads;
  static constexpr int kWorkgroupsPerCu = 1;

  static HIPATTN_DEVICE void run(const Args& args, unsigned workgroup, char* /*lds*/) {
    const int wanted =
        static_cast<int>(workgroup) * (kThreads / kLanesInRowTerm) + thread_index() / kLanesInRowTerm;
    const int row = min_of(wanted, args.rows - 1);  // spare lanes still take part in the reductions
    const int positions = args.inputs.batch.query_capacity;
    const Row place{row / positions / args.inputs.heads, row % positions,
                    row / positions % args.inputs.heads};
    const SoftmaxState state = state_of(args, place);
    // A row that saw no key has no score gradients, so its dO and dLSE don't count: padding may hold NaN.
    const bool is_live = state.log2_sum != kInfinity;

    float delta = 0;
    float largest = 0;
    for (int column = first_column(); column < args.inputs.value_size; column += kStep) {
      const Chunk<Type> grad = read(args, args.grad_out, place, column);
      const Chunk<Type> out = read(args, args.out, place, column);
      const bool has_residual = Type != DType::f32 && args.out_residual.data != nullptr;
      const Chunk<Type> residual =
          has_residual ? read(args, args.out_residual, place, column) : Chunk<Type>{};
      HIPATTN_UNROLL
      for (int e = 0; e < kLength; ++e) {
        const float value = to_float<Type>(grad[e]);
        delta = fused_multiply_add(value, to_float<Type>(out[e]) + to_float<Type>(residual[e]), delta);
        largest = larger(largest, magnitude(value));
      }
    }
    delta = reduce_lanes<1, kLanesInRowTerm>(is_live ? delta : 0, Plus{});
    const float grad_lse = is_live && args.grad_lse.data != nullptr
                               ? static_cast<const float*>(args.grad_lse.data)[place.in(args.grad_lse)]
                               : 0;
    // Beside a dLSE too large to be carried, the leader's noise is harmless.
    const float carried = min_of(magnitude(grad_lse) * RowTerms::kLeaderScale, RowTerms::kLeastLog2Sum);
    const float log2_sum = state.log2_sum != 0 ? state.log2_sum : grad_lse < 0 ? -carried : carried;
    PowerOfTwo scale{};
    if constexpr (Variant == 1)
      scale = PowerOfTwo::for_size(reduce_lanes<1, kLanesInRowTerm>(is_live ? largest : 0, Larger{}));
    if (wanted != row) return;
    if (first_column() == 0) {
      // Through log2_sum and delta, a NaN in a sink, a mask or dLSE reaches the products' operands.
      args.row_terms[row] = {state.max, with_packable_nan(log2_sum), with_packable_nan(delta - grad_lse),
                             scale.down()};
      if (args.delta.data != nullptr) static_cast<float*>(args.delta.data)[place.in(args.delta)] = delta;
    }
    if constexpr (Variant == 1) write_scaled(args, place, is_live, scale.up());
  }

 private:
  static constexpr int kLength = kChunkLength<Type>;
  static constexpr int kStep = kLanesInRowTerm * kLength;

  struct Row {
    int batch, position, head;
    HIPATTN_DEVICE int64_t in(const HeadsView& view) const { return view.offset(batch, position, head); }
  };

  static HIPATTN_DEVICE SoftmaxState state_of(const Args& args, const Row& row) {
    if (args.lse.data == nullptr) {
      return args.softmax_state[row.batch * args.state_batch_stride +
                                args.inputs.row_index(0, row.position, row.head)];
    }
    const float log2_sum = static_cast<const float*>(args.lse.data)[row.in(args.lse)] * kLog2OfE;
    if (magnitude(log2_sum) == kInfinity) return {0, kInfinity};
    // With no maximum taken out, a sum of 1 does not mean that the row is saturated.
    return {0, magnitude(log2_sum) < RowTerms::kLeastLog2Sum ? RowTerms::kLeastLog2Sum : log2_sum};
  }

  static HIPATTN_DEVICE int first_column() { return thread_index() % kLanesInRowTerm * kLength; }

  static HIPATTN_DEVICE Chunk<Type> read(const Args& args, const HeadsView& view, const Row& row,
                                         int column) {
    const auto* address = static_cast<const Element<Type>*>(view.data) + row.in(view);
    const int columns = args.inputs.value_size;
    if (view.access == Access::chunks && column + kLength <= columns)
      return Chunk<Type>::load(address + column);
    return tile_source<Type>([address](int) HIPATTN_LAMBDA { return address; }, 1, columns,
                             view.column_stride, view.access)
        .gather(0, column);
  }

  static HIPATTN_DEVICE void write_scaled(const Args& args, const Row& row, bool is_live, float factor) {
    auto* address = static_cast<Element<Type>*>(args.operand_grad_out.data) + row.in(args.operand_grad_out);
    for (int column = first_column(); column < args.inputs.value_size; column += kStep) {
      const Chunk<Type> grad = is_live ? read(args, args.grad_out, row, column) : Chunk<Type>{};
      float values[kLength];
      HIPATTN_UNROLL
      for (int e = 0; e < kLength; ++e) values[e] = to_float<Type>(grad[e]) * factor;
      round_run<Type, kLength>(values).store(address + column);
    }
  }
};

}  // namespace hipattn::kernels
