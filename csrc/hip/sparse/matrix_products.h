// Sparse attention's two products, on matrix units. Both read one row-major copy of the keys. Wavefronts
// beyond those that a product needs sit it out.
#pragma once

#include "hip/attention/cache_slices.h"
#include "hip/sparse/row_gatherer.h"
#include "hip/sparse/score_tile.h"

namespace hipattn::kernels {

template <class Shape>
struct ScoresAtom : MatrixAtom<Shape::kType> {
  static constexpr int kReadsAhead =
      Shape::kTiles.reads_ahead > 0 ? Shape::kTiles.reads_ahead : MatrixAtom<Shape::kType>::kReadsAhead;
};

// `row_at(row)` gives a StridedRow.
template <class Product, int Rows, int Depth, bool Whole, class RowAt>
HIPATTN_DEVICE auto hold_rows(const RowAt& row_at, int first_row, int first_column) {
  using Atom = typename Product::Atom;
  return Product::template hold<Rows, Depth>([&](int block, int span) HIPATTN_LAMBDA {
    const auto left = Atom::gather_left([&](int row, int depth) HIPATTN_LAMBDA {
      return row_at(first_row + 16 * block + row)
          .template read<Whole, Atom::kGatheredLength>(first_column + span * Product::kSpan + depth);
    });
    if constexpr (!Whole) end_batch_of_loads();
    return left;
  });
}

// Rows that stay in VGPRs, times the keys. A wavefront has a few rows, and one part of their depth.
template <class Shape>
class MatrixHeldRows {
  static constexpr DType kType = Shape::kType;
  using Product = MatrixProduct<kType, ScoresAtom<Shape>>;
  static constexpr int kRows = Shape::kTiles.score_rows;
  static constexpr int kDepth = Shape::kSize / Shape::kParts;
  static constexpr int kWaves = Shape::kRows / kRows * Shape::kParts;
  static_assert(kWaves <= Shape::kTiles.waves);

 public:
  // The same in the whole wavefront.
  HIPATTN_DEVICE int first_row() const { return wave_ / Shape::kParts * kRows; }

  template <bool Whole, class RowAt>
  HIPATTN_DEVICE void load(const RowAt& row_at) {
    if (!takes_part()) return;
    held_ = hold_rows<Product, kRows, kDepth, Whole>(row_at, first_row(), part() * kDepth);
  }

  HIPATTN_DEVICE void multiply(const KeyTile<Shape>& tile, char* lds) const {
    if (!takes_part()) return;
    Accumulator<Product, kRows, Shape::kKeys> scores{};
    Product::multiply(scores, held_, tile.template rows_from<kDepth>().from(0, part() * kDepth));
    scores.template emit<DType::f32>([&](int r, int key, const auto& run) HIPATTN_LAMBDA {
      run.store(score_at<Shape>(lds, part(), first_row() + scores.row(r), key));
    });
  }

 private:
  HIPATTN_DEVICE bool takes_part() const { return kWaves == Shape::kTiles.waves || wave_ < kWaves; }
  HIPATTN_DEVICE int part() const { return wave_ % Shape::kParts; }

  unsigned wave_ = wave_index();
  typename Product::template Held<kRows, kDepth> held_{};
};

// The weights times the keys' columns. A wavefront reads its columns of every key, and transposes them in
// its VGPRs.
template <class Shape>
class MatrixColumnSums {
  static constexpr DType kType = Shape::kType;
  using Product = MatrixProduct<kType>;
  static constexpr int kRows = Shape::kTiles.sum_rows;
  static constexpr int kWidth = Shape::kTiles.sum_columns;
  static constexpr int kAcross = Shape::kColumns / kWidth;
  static constexpr int kWaves = Shape::kWeightRows / kRows * kAcross;
  static_assert(kWaves <= Shape::kTiles.waves && Shape::kColumns % kWidth == 0);
  using Columns = ValueSlice<kType, kType, Shape::kKeys, kWidth>;
  using Sums = Accumulator<Product, kRows, kWidth>;
  using Weights = typename Product::template Registers<kRows, Shape::kKeys>;
  static constexpr bool kDefers = Shape::kTiles.defers_sums;
  static constexpr int kSteps = Shape::kKeys / Product::kSpan, kSpans = kWidth / Product::kSpan;

 public:
  HIPATTN_DEVICE void read_columns(const KeyTile<Shape>& tile) { columns_.pieces.read(tile, first_column()); }

  // As with `as_operand`, subnormal weights may count as 0 unless they are searched for.
  template <bool SearchesWeights>
  HIPATTN_DEVICE void add(const WeightsTile<Shape>& weights) {
    if (!takes_part()) return;
    const auto rows = weights.rows_from(first_row());
    const auto left = Weights::of([&](int block, int span) HIPATTN_LAMBDA {
      return Product::Atom::read_left(rows, 16 * block, Product::kSpan * span);
    });
    if constexpr (kDefers) {
      static_assert(!SearchesWeights);
      weights_ = left;
      columns_.for_each_fragment([&](int step, int span, const auto& right)
                                     HIPATTN_LAMBDA { fragments_[step][span] = right; });
    } else {
      columns_.template multiply<SearchesWeights>(sums_, left);
    }
  }

  // One of kSumSlots shares of what `add` has deferred.
  HIPATTN_DEVICE void add_deferred([[maybe_unused]] int slot) {
    if constexpr (kDefers) {
      constexpr int kBlocks = kRows / 16, kInSlot = kSteps * kSpans * kBlocks / kSumSlots;
      static_assert(kSteps * kSpans * kBlocks % kSumSlots == 0 && kWaves == Shape::kTiles.waves);
      end_slot();
      for_each_slot<0, kInSlot>([&](int own) HIPATTN_LAMBDA {
        const int index = slot * kInSlot + own;
        const int block = index % kBlocks, span = index / kBlocks % kSpans, step = index / kBlocks / kSpans;
        Product::template multiply_span<false>(sums_, block, span, weights_.fragment[block][step],
                                               fragments_[step][span]);
      });
      end_slot();
    }
  }

  // Calls `visit(sum, row)` with a reference to each of the lane's sums.
  template <class Visit>
  HIPATTN_DEVICE void for_each(const Visit& visit) {
    sums_.for_each([&](float& sum, int r, int) HIPATTN_LAMBDA { visit(sum, first_row() + Sums::row(r)); });
  }

  // Calls `visit(row)`, and then what that returns with (column, sums) for each of the lane's runs, which
  // have from 4 to `Longest`.
  template <int Longest = 4, class Visit>
  HIPATTN_DEVICE void emit(const Visit& visit) const {
    if (!takes_part()) return;
    HIPATTN_UNROLL
    for (int r = 0; r < Sums::kRowSlots; ++r) {
      const auto store = visit(first_row() + Sums::row(r));
      Columns::template for_each_run<Longest>(
          sums_, r, [&](int column, auto& run) HIPATTN_LAMBDA { store(first_column() + column, run); });
    }
  }

 private:
  HIPATTN_DEVICE bool takes_part() const { return kWaves == Shape::kTiles.waves || wave_ < kWaves; }
  HIPATTN_DEVICE int first_row() const { return wave_ / kAcross % (Shape::kWeightRows / kRows) * kRows; }
  HIPATTN_DEVICE int first_column() const { return wave_ % kAcross * kWidth; }

  unsigned wave_ = wave_index();
  Columns columns_;
  Sums sums_{};
  // The operands of the deferred sums.
  Weights weights_{};
  typename Product::Atom::Right fragments_[kSteps][kSpans] = {};
};

}  // namespace hipattn::kernels
