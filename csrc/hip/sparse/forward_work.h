// What the forward's two main loops share: a workgroup's rows and keys, and the way out for its results.
//
//   LDS    floats [rows]   what each row's output is to be multiplied by; twice in the paired loop
#pragma once

#include "hip/attention/lazy_softmax.h"
#include "hip/sparse/key_stream.h"
#include "hip/sparse/products.h"
#include "hip/sparse/row_output.h"
#include "hip/sparse/splits.h"

namespace hipattn::kernels {

template <class Shape>
class ForwardWork {
  static constexpr DType kType = Shape::kType;
  static constexpr int kRowFactors = Shape::kTiles.row_factors();
  static constexpr bool kMayHaveValues = !reads_records(Shape::kVariant);

 public:
  HIPATTN_DEVICE ForwardWork(const SparseForwardArgs& args, const Unit& unit, int piece,
                             const ListSplit& split, char* lds)
      : args_(args), unit_(unit), piece_(piece), split_(split), lds_(lds) {}

  HIPATTN_DEVICE char* lds() const { return lds_; }
  HIPATTN_DEVICE float scale() const { return scale_; }
  HIPATTN_DEVICE bool has_values() const { return kMayHaveValues && has_values_; }
  HIPATTN_DEVICE void copy_values(const KeyEntry* entries, const KeyTile<Shape>& tile) const {
    if constexpr (kMayHaveValues) RowGatherer<Shape>::copy_values(reread(args_.inputs), unit_, entries, tile);
  }

  // A row sees the keys whose KeyEntry::index is under this.
  HIPATTN_DEVICE int key_limit(int row) const {
    const SparseArgs& args = reread(args_.inputs);
    return args.is_causal ? length_ - args.tokens + unit_.at(args, row).token + 1 : kSkipped;
  }

  // `held` has a `load`, as HeldRows do.
  template <class Held>
  HIPATTN_DEVICE void load_queries(Held& held) const {
    const SparseArgs& args = args_.inputs;
    const auto row_at = [&](int row) HIPATTN_LAMBDA {
      const UnitRow own = unit_.at(args, row);
      return StridedRow<kType>::of(args.q, unit_.offset_in(args.q, own), own.exists ? args.head_size : 0);
    };
    if (StridedRow<kType>::are_whole(args.q, args.head_size)) {
      held.template load<true>(row_at);
    } else {
      held.template load<false>(row_at);
    }
  }

  // Calls `loop(stream)` for the split's share of each list, and returns whether the results must be NaN. The
  // splits share the tiles of all the lists, laid end to end.
  template <class Loop>
  HIPATTN_DEVICE bool attend(const Loop& loop) const {
    constexpr int kKeys = Shape::kKeys;
    const SparseArgs& args = args_.inputs;
    if (thread_index() == 0) missing_key_flag<Shape>(lds_) = 0;
    lds_sync();
    const int tiles =
        ceil_div(length_, kKeys) + (args.list_count == 2 ? ceil_div(length_of(args.lists[1]), kKeys) : 0);
    const int64_t share = int64_t{max_of(ceil_div(tiles, split_.count), args_.fewest_keys / kKeys)} * kKeys;
    int64_t first = split_.index * share;
    HIPATTN_NO_UNROLL
    for (int index = 0; index < args.list_count; ++index) {
      const KeyListArgs& list = args.lists[index];
      const int length = length_of(list);
      Range positions = clip(first, first + share, length);
      first -= int64_t{ceil_div(length, kKeys)} * kKeys;
      if (!args.has_block_table) positions = without_padding(list, unit_, positions);
      if (positions.size() == 0) continue;
      KeyStream<Shape> stream(args, list, unit_, positions, key_limit(0), lds_);
      loop(stream);
      stream.finish();
    }
    if (args.has_block_table && length_ != given_length(args.lists[0], unit_.batch, 0)) return true;
    return missing_key_flag<Shape>(lds_) != 0 && !args.skips_past_end;
  }

  HIPATTN_DEVICE float* row_factors(int buffer = 0) const {
    return reinterpret_cast<float*>(lds_ + kRowFactors) + buffer * Shape::kRows;
  }

  // By the factors of a step. The whole wavefront must call it.
  template <class Sums>
  HIPATTN_DEVICE void rescale(Sums& out, int buffer = 0) const {
    const float* factors = row_factors(buffer);
    bool shrinks = false;
    HIPATTN_UNROLL
    for (int first = 0; first < Shape::kRows; first += kWaveSize)
      shrinks |= factors[first + lane_index() % Shape::kRows] != 1;
    if (HIPATTN_RARELY(any_lane(shrinks)))
      out.for_each([&](float& sum, int row) HIPATTN_LAMBDA { sum = unpaired(sum * factors[row]); });
  }

  // For the lanes that have a row's softmax. A barrier must come before `store_columns`.
  template <class Scores>
  HIPATTN_DEVICE void store_row(int row, LazySoftmax<kType, Scores>& softmax, float largest_logit) const {
    const SparseForwardArgs& args = reread(args_);
    softmax.finish_sums();
    const SparseRowSums total{softmax.total(0), Scores::reduce_row(largest_logit, Larger{})};
    const UnitRow own = unit_.at(args.inputs, row);
    const bool stores = own.exists && Scores::lane_in_row() == 0;
    if (is_split() && stores) args.partial_sums[first_partial(args) + row] = total;
    const float factor = is_split() ? 1 : finish_sparse_row<kType>(args, unit_, own, total, stores);
    row_factors()[row] = factor * softmax.kFinalScale;
  }

  template <class Sums>
  HIPATTN_DEVICE void store_columns(Sums& out) const {
    const SparseForwardArgs& args = reread(args_);
    if (Shape::kIsMatrix && !is_split() && args.out.access == Access::chunks &&
        args.inputs.value_size == Shape::kColumns)
      return store_whole_rows(args, out);
    out.emit([&](int row) HIPATTN_LAMBDA {
      const UnitRow at = unit_.at(args.inputs, row);
      const int64_t offset =
          is_split() ? (first_partial(args) + row) * args.partial_pitch : unit_.offset_in(args.out, at);
      return [&, at, offset, gain = row_factors()[row]](int column, const float (&sums)[4]) HIPATTN_LAMBDA {
        if (!at.exists || column >= args.inputs.value_size) return;
        if (!is_split()) return store_sparse_columns<kType>(args, offset, column, gain, sums);
        const float scaled[4] = {sums[0] * gain, sums[1] * gain, sums[2] * gain, sums[3] * gain};
        round_run<DType::f32, 4>(scaled).store(reinterpret_cast<uint32_t*>(args.partial_out) + offset +
                                               column);
      };
    });
  }

 private:
  // Tests of bounds and alignment between the stores would cost a short list much of its time.
  template <class Sums>
  HIPATTN_DEVICE void store_whole_rows(const SparseForwardArgs& args, Sums& out) const {
    out.template emit<kChunkLength<kType>>([&](int row) HIPATTN_LAMBDA {
      const UnitRow at = unit_.at(args.inputs, row);
      const int64_t offset = unit_.offset_in(args.out, at);
      return [&, at, offset, gain = row_factors()[row]](int column, const auto& sums) HIPATTN_LAMBDA {
        if (at.exists) store_sparse_columns<kType, true>(args, offset, column, gain, sums);
      };
    });
  }

  HIPATTN_DEVICE bool is_split() const { return split_.count > 1; }
  HIPATTN_DEVICE int64_t first_partial(const SparseForwardArgs& args) const {
    return partial_row(args.inputs, piece_, unit_.key_head, unit_.first_row);
  }
  HIPATTN_DEVICE int length_of(const KeyListArgs& list) const {
    return static_cast<int>(
        broadcast(clamp_to(given_length(list, unit_.batch, unit_.token), 0, list.count), 0));
  }

  const SparseForwardArgs& args_;
  Unit unit_;
  int piece_;
  ListSplit split_;
  char* lds_;
  HotArgument<float> scale_ = args_.inputs.scale;
  bool has_values_ = args_.inputs.v.data != nullptr;
  int length_ = length_of(args_.inputs.lists[0]);
};

// One row's softmax in each lane, and its largest logit.
template <class Shape, class Scores>
class SparseSoftmax {
 public:
  // Turns scores into weights, and returns the factor for the row's earlier sums. It calls `fill(0)` and
  // `fill(1)` on the way.
  template <class Fill>
  HIPATTN_DEVICE float weigh(const ForwardWork<Shape>& work, const KeyStep<Shape>& step, int row,
                             Scores& scores, const Fill& fill) {
    fill(0);
    scale_scores(scores, work.scale());
    if (HIPATTN_RARELY(!step.is_full))
      hide_keys(scores, step.entries, work.key_limit(recomputed(row)), -kInfinity);
    scores.for_each([&](float logit, int, int) HIPATTN_LAMBDA { largest_ = larger(largest_, logit); });
    fill(1);
    float factor = 1;
    if (HIPATTN_RARELY(!softmax_.admits(scores))) factor = softmax_.raise(scores).of_row[0];
    softmax_.weigh(scores);
    softmax_.settle();
    pin(largest_);
    return factor;
  }

  HIPATTN_DEVICE void store(const ForwardWork<Shape>& work, int row, bool is_invalid) {
    if (is_invalid) softmax_.invalidate();
    work.store_row(row, softmax_, largest_);
  }

 private:
  static_assert(Scores::kRowSlots == 1);

  LazySoftmax<Shape::kType, Scores> softmax_{1.0F};
  float largest_ = -kInfinity;
};

}  // namespace hipattn::kernels
