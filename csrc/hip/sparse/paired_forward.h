// The forward's main loop for gfx950, whose products are too short to hide a softmax that all wavefronts do
// at once. Each SIMD has a wavefront of either role, and a step has one barrier.
//
// The first four wavefronts each hold 16 rows of Q, and make a tile's weights. The last four divide the
// output's columns, and add the tile before it. All of them load.
//
//   LDS    K [3, keys, Size]   the tile that is added, the one that is weighed, and the one that lands
//          P [2, rows, keys]   with the keys in the order of `place_of_key`
//          KeyEntries, and what ForwardWork needs
//
// A `v` of its own takes K's place in the stage, between the two products.
#pragma once

#include "hip/sparse/forward_work.h"
#include "hip/tile/swizzled_atoms.h"

namespace hipattn::kernels {

// ColumnSums by transposing reads. Half a wavefront reads 8 neighbouring keys, which the tile's padding keeps
// in other banks. So a lane's depths are 4 keys of each half of the tile.
template <class Shape>
class TransposedColumnSums {
  static constexpr DType kType = Shape::kType;
  static constexpr int kWidth = Shape::kTiles.sum_columns;
  using Product = MatrixProduct<kType, TransposingAtom<kType>>;
  using Sums = Accumulator<Product, Shape::kRows, kWidth>;

  struct Columns {
    const Element<kType>*first_half, *second_half;

    HIPATTN_DEVICE Chunk<kType> read_16_columns(int /*first_key*/, int column) const {
      return read_transposed<kType>(first_half + column, second_half + column);
    }
  };

 public:
  static HIPATTN_DEVICE int place_of_key(unsigned key) { return key % 16 / 4 * 8 + key / 16 * 4 + key % 4; }

  HIPATTN_DEVICE void add(const WeightsTile<Shape>& weights, const KeyTile<Shape>& tile) {
    const Element<kType>* own = tile.row_major(lane_index() / 4, first_column_ + lane_index() % 4 * 4);
    const Columns columns{own, own + (tile.row_major(16, 0) - tile.row_major(0, 0))};
    Product::multiply(sums_, weights.rows_from(), WholeTileOperand<Columns, Shape::kKeys>{columns});
  }

  template <class Visit>
  HIPATTN_DEVICE void for_each(const Visit& visit) {
    sums_.for_each([&](float& sum, int r, int) HIPATTN_LAMBDA { visit(sum, Sums::row(r)); });
  }

  template <int Longest = 4, class Visit>
  HIPATTN_DEVICE void emit(const Visit& visit) const {
    for_each_slot<0, Sums::kRowSlots>([&](int r) HIPATTN_LAMBDA {
      const auto store = visit(Sums::row(r));
      for_each_slot<0, Sums::kColumnSlots / 4>([&](int run) HIPATTN_LAMBDA {
        const float* at = &sums_.at[r][4 * run];
        const float sums[4] = {at[0], at[1], at[2], at[3]};
        store(first_column_ + Sums::column(4 * run), sums);
      });
    });
  }

 private:
  int first_column_ = wave_index() % (Shape::kColumns / kWidth) * kWidth;
  Sums sums_{};
};

template <class Shape>
class PairedForward {
  using Work = ForwardWork<Shape>;
  using Atom = ScoresAtom<Shape>;
  using Product = MatrixProduct<Shape::kType, Atom>;
  using Out = TransposedColumnSums<Shape>;
  using Scores = Accumulator<Product, 16, Shape::kKeys>;
  static constexpr int kWavesInRole = Shape::kTiles.waves / 2;
  static constexpr int kDepth = Shape::kSize / Shape::kParts;
  static_assert(Shape::kRows == 16 * kWavesInRole && Shape::kKeys == Product::kSpan && Shape::kParts == 2);

 public:
  static HIPATTN_DEVICE void run(const Work& work) {
    if (wave_index() >= kWavesInRole) {
      add_tiles(work);
    } else {
      weigh_tiles(work);
    }
  }

 private:
  struct Queries {
    int first_row;
    typename Product::template Held<16, kDepth> parts[Shape::kParts];

    template <bool Whole, class RowAt>
    HIPATTN_DEVICE void load(const RowAt& row_at) {
      HIPATTN_UNROLL
      for (int part = 0; part < Shape::kParts; ++part)
        parts[part] = hold_rows<Product, 16, kDepth, Whole>(row_at, first_row, part * kDepth);
    }

    // In the parts that backward has, for the same bits.
    HIPATTN_DEVICE Scores times(const KeyTile<Shape>& tile) const {
      Scores first{}, second{};
      Product::multiply(first, parts[0], tile.template rows_from<kDepth>());
      Product::multiply(second, parts[1], tile.template rows_from<kDepth>().from(0, kDepth));
      first.for_each([&](float& score, int r, int c)
                         HIPATTN_LAMBDA { score = unpaired(score + second.at[r][c]); });
      return first;
    }
  };

  // A list takes a step more than it has tiles. The roles refill at opposite ends of a step, so that one
  // multiplies meanwhile.
  template <bool RefillsFirst, class Step>
  static HIPATTN_DEVICE bool for_each_step(const Work& work, const Step& take_step) {
    return work.attend([&](KeyStream<Shape>& stream) HIPATTN_LAMBDA {
      HIPATTN_NO_UNROLL
      for (int tile = 0; tile <= stream.tiles(); ++tile) {
        const KeyStep<Shape> step = stream.begin_step(tile);
        stream.look_at_next(tile);
        if (HIPATTN_RARELY(work.has_values() && tile > 0)) {
          work.copy_values(stream.entries(tile - 1), step.previous);
          lds_sync();
        }
        if constexpr (!RefillsFirst) take_step(step);
        stream.refill(tile, [](int) HIPATTN_LAMBDA {});
        if constexpr (RefillsFirst) take_step(step);
        stream.await_next_tile();
      }
    });
  }

  static HIPATTN_DEVICE void weigh_tiles(const Work& work) {
    Queries queries{wave_index() * 16, {}};
    work.load_queries(queries);
    SparseSoftmax<Shape, Scores> softmax;
    const int row = queries.first_row + Scores::row(0);
    const bool is_invalid = for_each_step<false>(work, [&](const KeyStep<Shape>& step) HIPATTN_LAMBDA {
      Scores scores = queries.times(step.tile);
      work.row_factors(step.index & 1)[row] =
          softmax.weigh(work, step, row, scores, [](int) HIPATTN_LAMBDA {});
      const Chunk<Shape::kType> weights = Atom::left_from(scores, 0, 0);
      HIPATTN_UNROLL
      for (int half = 0; half < 2; ++half) {
        const int place = Out::place_of_key(Scores::column(4 * half));
        Run<Shape::kType, 4>{{weights.word[2 * half], weights.word[2 * half + 1]}}.store(
            WeightsTile<Shape>(work.lds(), step.index & 1).row_major(row, place));
      }
    });
    softmax.store(work, row, is_invalid);
    lds_sync();
  }

  static HIPATTN_DEVICE void add_tiles(const Work& work) {
    Out out;
    for_each_step<true>(work, [&](const KeyStep<Shape>& step) HIPATTN_LAMBDA {
      if (HIPATTN_RARELY(step.index == 0)) return;
      const int buffer = (step.index - 1) & 1;
      work.rescale(out, buffer);
      out.add(WeightsTile<Shape>(work.lds(), buffer), step.previous);
    });
    lds_sync();
    work.store_columns(out);
  }
};

}  // namespace hipattn::kernels
