// The forward's main loop in which every wavefront takes part in both products, by `stream_keys`. Q stays in
// VGPRs, and the wavefronts divide its rows and its depth for the scores. For the output they divide the
// columns.
//
//   LDS    K [stages, keys, Size]     once, row-major, and so also V
//          the scores' parts, and P   see score_tile.h
//          KeyEntries, and what ForwardWork needs
//
// A `v` of its own takes K's place in the stage, between the two products.
#pragma once

#include "hip/sparse/forward_work.h"

namespace hipattn::kernels {

template <class Shape>
class JointForward {
  using Scores = ThreadScores<Shape>;
  static constexpr bool kKeepsColumns = Shape::kTiles.stages == 1;

 public:
  static HIPATTN_DEVICE void run(const ForwardWork<Shape>& work) {
    // As members of one object, these would leave memory only after the compiler has paired their loads.
    SparseSoftmax<Shape, Scores> softmax;
    HeldRows<Shape> queries;
    ColumnSums<Shape> out;
    JointForward loop{work, softmax, queries, out};
    work.load_queries(queries);
    const bool is_invalid =
        work.attend([&](KeyStream<Shape>& stream) HIPATTN_LAMBDA { stream_keys(stream, loop); });
    for_each_slot<0, kSumSlots>([&](int slot) HIPATTN_LAMBDA { loop.fill(slot); });
    softmax.store(work, Scores::row(), is_invalid);
    lds_sync();
    work.store_columns(out);
  }

  HIPATTN_DEVICE void multiply_rows(const KeyStep<Shape>& step) {
    queries_.multiply(step.tile, work_.lds());
    if (HIPATTN_RARELY(work_.has_values())) {
      lds_sync();
      work_.copy_values(step.entries, step.tile);
      if constexpr (kKeepsColumns) lds_sync();
    }
    if constexpr (kKeepsColumns) out_.read_columns(step.tile);
  }

  HIPATTN_DEVICE void fill(int slot) { out_.add_deferred(slot); }

  HIPATTN_DEVICE void weigh(const KeyStep<Shape>& step) {
    fill(kLandingSlots);
    Scores scores = Scores::sum_of_parts(work_.lds());
    work_.row_factors()[Scores::row()] = softmax_.weigh(
        work_, step, Scores::row(), scores, [&](int slot) HIPATTN_LAMBDA { fill(kLandingSlots + 1 + slot); });
    scores.publish(WeightsTile<Shape>(work_.lds()));
    fill(kLandingSlots + 3);
  }

  HIPATTN_DEVICE void add_columns(const KeyStep<Shape>& step) {
    work_.rescale(out_);
    if constexpr (!kKeepsColumns) out_.read_columns(step.tile);
    out_.template add<false>(WeightsTile<Shape>(work_.lds()));
  }

 private:
  HIPATTN_DEVICE JointForward(const ForwardWork<Shape>& work, SparseSoftmax<Shape, Scores>& softmax,
                              HeldRows<Shape>& queries, ColumnSums<Shape>& out)
      : work_(work), softmax_(softmax), queries_(queries), out_(out) {}

  const ForwardWork<Shape>& work_;
  SparseSoftmax<Shape, Scores>& softmax_;
  HeldRows<Shape>& queries_;
  ColumnSums<Shape>& out_;
};

}  // namespace hipattn::kernels
