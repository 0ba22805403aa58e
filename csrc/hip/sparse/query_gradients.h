// Sparse attention's dQ, and the dS and P that the keys' gradients need. `Size` bounds the head size.
//
// A workgroup takes up to 32 heads of one token. Their rows of Q and of dO are held one above the other, so
// that one product with the keys gives both the scores and dP. key_stream.h has the main loop.
//
//   LDS    K [stages, keys, Size]
//          the parts of the scores and of dP, and dS    see score_tile.h
//          KeyEntries
//
// With a `v` of its own, the rows of dO wait until V has taken a stage.
#pragma once

#include "hip/attention/softmax.h"
#include "hip/sparse/backward_args.h"
#include "hip/sparse/key_stream.h"
#include "hip/sparse/products.h"

namespace hipattn::kernels {

template <DType Type, KernelPath Path, int Size, int>
class SparseQueryGradients {
  using Shape = SparseShape<kFamily, Type, Path, Size, kGradientTiles>;
  using Scores = ThreadScores<Shape>;
  static constexpr int kHeads = Shape::kWeightRows;
  static constexpr bool kKeepsColumns = Shape::kTiles.stages == 1;

 public:
  using Args = SparseBackwardArgs;
  static constexpr int kThreads = Shape::kThreads;
  static constexpr int kWorkgroupsPerCu = Shape::kTiles.occupancy;
  static constexpr int kLdsBytes = Shape::kTiles.lds_bytes();

  static HIPATTN_DEVICE void run(const Args& args, unsigned workgroup, char* lds) {
    const SparseArgs& inputs = args.inputs;
    const WorkgroupPlace place = place_of(inputs, workgroup);
    if (place.piece >= inputs.pieces) return;
    const Unit unit =
        unit_of(inputs, args.first_list() + place.piece, place.key_head, place.row_tile * kHeads);
    HeldRows<Shape> rows;  // not members: see JointForward
    ColumnSums<Shape> grad_q;
    SparseQueryGradients gradients(args, unit, place.piece, lds, rows, grad_q);
    const Range positions = without_padding(inputs.lists[0], unit, {0, inputs.lists[0].count});
    if (positions.size() > 0) {
      KeyStream<Shape> stream(inputs, inputs.lists[0], unit, positions, kSkipped, lds);
      stream_keys(stream, gradients);
      stream.finish();
    }
    gradients.store(reread(args));
  }

  // These four are for stream_keys.
  static HIPATTN_DEVICE void fill(int /*slot*/) {}

  HIPATTN_DEVICE void multiply_rows(const KeyStep<Shape>& step) {
    const bool needs_values = has_values_ && rows_.first_row() >= kHeads;
    if (!HIPATTN_RARELY(needs_values)) rows_.multiply(step.tile, lds_);
    if constexpr (kKeepsColumns) grad_q_.read_columns(step.tile);
    if (!HIPATTN_RARELY(has_values_)) return;
    lds_sync();
    RowGatherer<Shape>::copy_values(reread(args_.inputs), unit_, step.entries, step.previous);
    lds_sync();
    if (needs_values) rows_.multiply(step.previous, lds_);
  }

  HIPATTN_DEVICE void weigh(const KeyStep<Shape>& step) {
    Scores weights = Scores::sum_of_parts(lds_), gradients = Scores::sum_of_parts(lds_, kHeads);
    scale_scores(weights, scale_);
    weights.for_each([&](float& weight, int, int c) HIPATTN_LAMBDA {
      weight =
          with_packable_nan(fast_exp2(fused_multiply_add(weight - state_.max, kLog2OfE, -state_.log2_sum)));
      // For a key that holds its whole row, the difference is rounding noise, which huge logits would
      // magnify.
      const bool holds_row = weight == 1 && state_.log2_sum == 0;
      float& gradient = gradients.at[0][c];
      gradient = with_packable_nan(weight * (holds_row ? grad_lse_ : gradient - delta_));
    });
    if (HIPATTN_RARELY(!step.is_full)) hide_keys(gradients, step.entries, kSkipped, 0);
    gradients.publish(WeightsTile<Shape>(lds_));
    if (own_weights_ == nullptr) return;
    const int first_position = step.index * Shape::kKeys;
    gradients.template as_operand<Type>().store(own_weights_ + first_position);
    weights.template as_operand<Type>().store(own_weights_ + first_position + to_probabilities_);
  }

  HIPATTN_DEVICE void add_columns(const KeyStep<Shape>& step) {
    if constexpr (!kKeepsColumns) grad_q_.read_columns(step.tile);
    grad_q_.template add<true>(WeightsTile<Shape>(lds_));
  }

 private:
  HIPATTN_DEVICE SparseQueryGradients(const Args& args, const Unit& unit, int piece, char* lds,
                                      HeldRows<Shape>& rows, ColumnSums<Shape>& grad_q)
      : args_(args), unit_(unit), lds_(lds), rows_(rows), grad_q_(grad_q) {
    const UnitRow own = unit.at(args.inputs, Scores::row());
    read_row_terms(own);
    load_rows();
    if (args.weights == nullptr || !own.exists) return;
    const int64_t row = args.weights_row(piece, unit.key_head, false) + unit.first_row + Scores::row();
    own_weights_ = static_cast<Element<Type>*>(args.weights) + row * args.weights_pitch + Scores::first_key();
  }

  HIPATTN_DEVICE StridedRow<Type> row_of(const HeadsView& view, const UnitRow& row, int columns) const {
    return StridedRow<Type>::of(view, unit_.offset_in(view, row), row.exists ? columns : 0);
  }

  HIPATTN_DEVICE void load_rows() {
    const SparseArgs& inputs = args_.inputs;
    const bool holds_queries = rows_.first_row() < kHeads;
    const auto row_at = [&](int row) HIPATTN_LAMBDA {
      const UnitRow own = unit_.at(inputs, row % kHeads);
      return holds_queries ? row_of(inputs.q, own, inputs.head_size)
                           : row_of(args_.grad_out, own, inputs.value_size);
    };
    if (StridedRow<Type>::are_whole(inputs.q, inputs.head_size) &&
        StridedRow<Type>::are_whole(args_.grad_out, inputs.value_size)) {
      rows_.template load<true>(row_at);
    } else {
      rows_.template load<false>(row_at);
    }
  }

  // rowsum(dO * O), with what rounding took from O.
  template <bool Whole>
  HIPATTN_DEVICE float row_product(const UnitRow& own) const {
    const int columns = args_.inputs.value_size;
    const StridedRow<Type> gradient = row_of(args_.grad_out, own, columns),
                           out = row_of(args_.out, own, columns);
    StridedRow<Type> residual = out;
    if (args_.out_residual == nullptr) {
      residual.columns = 0;
    } else {
      residual.data = static_cast<const Element<Type>*>(args_.out_residual) + unit_.offset_in(args_.out, own);
    }
    constexpr int kLength = kChunkLength<Type>;
    float sum = 0;
    HIPATTN_NO_UNROLL
    for (int column = kLength * Scores::lane_in_row(); column < columns;
         column += kLength * Scores::kLanesPerRow) {
      const auto of_gradient = gradient.template read<Whole>(column),
                 of_out = out.template read<Whole>(column),
                 of_residual = residual.template read<Whole>(column);
      HIPATTN_UNROLL
      for (int e = 0; e < kLength; ++e)
        sum = fused_multiply_add(to_float<Type>(of_gradient[e]),
                                 to_float<Type>(of_out[e]) + to_float<Type>(of_residual[e]), sum);
    }
    return Scores::reduce_row(sum, Plus{});
  }

  HIPATTN_DEVICE void read_row_terms(const UnitRow& own) {
    const SparseArgs& inputs = args_.inputs;
    const bool is_whole =
        StridedRow<Type>::are_whole(args_.grad_out, inputs.value_size) && args_.out.access == Access::chunks;
    const float product = is_whole ? row_product<true>(own) : row_product<false>(own);
    if (!own.exists) return;
    const int64_t index = unit_.index_of(inputs, own);
    state_ = args_.softmax_state[index];
    if (args_.grad_lse.data != nullptr)
      grad_lse_ = static_cast<const float*>(args_.grad_lse.data)[unit_.offset_in(args_.grad_lse, own)];
    delta_ = product - grad_lse_;
    if (args_.sink_terms == nullptr || Scores::lane_in_row() != 0) return;
    const float sink = load_float(inputs.sinks.data, inputs.sinks.dtype, own.head * inputs.sinks.head_stride);
    // A sink that stands alone is its row's lse.
    const bool is_alone = state_.log2_sum == kInfinity;
    const float share = fast_exp2(fused_multiply_add(sink - state_.max, kLog2OfE, -state_.log2_sum));
    args_.sink_terms[index] = sink == -kInfinity ? 0 : is_alone ? grad_lse_ : -share * delta_;
  }

  HIPATTN_DEVICE void store(const Args& args) {
    const SparseArgs& inputs = args.inputs;
    if (args.grad_q.data == nullptr) return;
    grad_q_.emit([&](int row) HIPATTN_LAMBDA {
      const UnitRow at = unit_.at(inputs, row);
      Element<Type>* address =
          static_cast<Element<Type>*>(args.grad_q.data) + unit_.offset_in(args.grad_q, at);
      // A token whose list has no key that exists has met no NaN weight, though its results are NaN.
      const float gain =
          args.softmax_state[unit_.index_of(inputs, at)].log2_sum >= -kInfinity ? inputs.scale : kNaN;
      return [&, at, address, gain](int column, const float (&sums)[4]) HIPATTN_LAMBDA {
        const float scaled[4] = {sums[0] * gain, sums[1] * gain, sums[2] * gain, sums[3] * gain};
        round_run<Type, 4>(scaled).store_in_row(address, column, at.exists ? inputs.head_size : 0,
                                                args.grad_q.access == Access::chunks);
      };
    });
  }

  const Args& args_;
  const Unit& unit_;
  char* lds_;
  HotArgument<float> scale_ = args_.inputs.scale;
  bool has_values_ = args_.inputs.v.data != nullptr;
  int64_t to_probabilities_ = int64_t{args_.inputs.group.value} * args_.weights_pitch;
  // Of the thread's row.
  SoftmaxState state_{0, kInfinity};
  float delta_ = 0, grad_lse_ = 0;
  Element<Type>* own_weights_ = nullptr;
  HeldRows<Shape>& rows_;
  ColumnSums<Shape>& grad_q_;
};

}  // namespace hipattn::kernels
