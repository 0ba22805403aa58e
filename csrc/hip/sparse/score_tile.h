// The scores on their way through LDS, from the parts that wavefronts sum to the weights that all of them
// read. Here a thread takes a few neighbouring keys of one row.
//
//   LDS    floats [parts, rows, keys]
//          weights [weight rows, keys]
#pragma once

#include "hip/sparse/key_entries.h"
#include "hip/tile/product.h"

namespace hipattn::kernels {

// Of a run of up to 8 keys. NVIDIA's lanes write 8 keys of each of 4 rows at once, which the swizzle keeps in
// other banks.
template <class Shape>
HIPATTN_DEVICE uint32_t* score_at(char* lds, int part, int row, int key) {
  constexpr int kInLds = Shape::kTiles.scores();
  constexpr int kSwizzle = Shape::kTiles.swizzles_scores() ? 8 : 0;
  return reinterpret_cast<uint32_t*>(lds + kInLds) + (part * Shape::kRows + row) * Shape::kScorePitch +
         (key ^ (row << 2 & kSwizzle));
}

template <class Shape>
struct WeightsTile : LdsTile<TileProduct<Shape::kTiles.weights_kind().dtype, Shape::kTiles.kind.path>,
                             Shape::kWeightRows, Shape::kKeys, Sum::over_columns> {
  static constexpr int kInLds = Shape::kTiles.weights();

  HIPATTN_DEVICE explicit WeightsTile(char* lds, int buffer = 0)
      : WeightsTile::LdsTile(lds + kInLds + buffer * WeightsTile::kBytes) {}
};

// A plain product could be fused with the subtraction of the maximum, which would then not be exact.
template <class Scores>
HIPATTN_DEVICE void scale_scores(Scores& scores, float scale) {
  scores.for_each([&](float& score, int, int)
                      HIPATTN_LAMBDA { score = unpaired(fused_multiply_add(score, scale, 0)); });
}

// Gives `value` to the keys whose KeyEntry::index is not under `limit`.
template <class Scores>
HIPATTN_DEVICE void hide_keys(Scores& scores, const KeyEntry* entries, int limit, float value) {
  scores.for_each([&](float& score, int, int c)
                      HIPATTN_LAMBDA { score = entries[Scores::column(c)].index < limit ? score : value; });
}

// It has what a softmax needs of an Accumulator.
template <class Shape>
struct ThreadScores {
  static constexpr int kRowSlots = 1;
  static constexpr int kLanesPerRow = Shape::kThreads / Shape::kWeightRows;
  static constexpr int kLength = max_of(1, Shape::kKeys / kLanesPerRow);
  static_assert(kLanesPerRow <= kWaveSize);

  float at[1][kLength];

  static HIPATTN_DEVICE int row() { return static_cast<unsigned>(thread_index()) / kLanesPerRow; }
  static HIPATTN_DEVICE int lane_in_row() { return static_cast<unsigned>(thread_index()) % kLanesPerRow; }
  // Where a row has more lanes than keys, the later lanes repeat the first ones.
  static HIPATTN_DEVICE int first_key() { return lane_in_row() * kLength % Shape::kKeys; }
  static HIPATTN_DEVICE int column(int slot) { return first_key() + slot; }

  static HIPATTN_DEVICE ThreadScores sum_of_parts(char* lds, int first_row = 0) {
    constexpr int kRun = min_of(kLength, 4);
    ThreadScores scores;
    HIPATTN_UNROLL
    for (int part = 0; part < Shape::kParts; ++part) {
      HIPATTN_UNROLL
      for (int first = 0; first < kLength; first += kRun) {
        const auto run =
            Run<DType::f32, kRun>::load(score_at<Shape>(lds, part, first_row + row(), first_key() + first));
        HIPATTN_UNROLL
        for (int e = 0; e < kRun; ++e)
          scores.at[0][first + e] = part == 0 ? bit_cast<float>(run[e])
                                              : unpaired(scores.at[0][first + e] + bit_cast<float>(run[e]));
      }
    }
    return scores;
  }

  template <DType Type>
  HIPATTN_DEVICE Run<Type, kLength> as_operand() const {
    if constexpr (Type == DType::f32 || kLength == 1) {
      return round_run<Type, kLength>(at[0]);
    } else {
      Run<Type, kLength> run;
      HIPATTN_UNROLL
      for (int w = 0; w < kLength / 2; ++w) run.word[w] = pack_operand<Type>(at[0][2 * w], at[0][2 * w + 1]);
      return run;
    }
  }

  HIPATTN_DEVICE void publish(const WeightsTile<Shape>& tile) const {
    as_operand<WeightsTile<Shape>::kType>().store(tile.row_major(row(), first_key()));
  }

  template <class Visit>
  HIPATTN_DEVICE void for_each(const Visit& visit) {
    HIPATTN_UNROLL
    for (int c = 0; c < kLength; ++c) visit(at[0][c], 0, c);
  }

  template <class Combine>
  static HIPATTN_DEVICE float reduce_row(float value, const Combine& combine) {
    return reduce_lanes<1, kLanesPerRow>(value, combine);
  }
};

}  // namespace hipattn::kernels
