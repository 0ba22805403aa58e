// Rotary embedding of one chunk of a row: the pair (x, y) becomes (x cos - y sin, y cos + x sin).
#pragma once

#include "hip/kv_cache/args.h"
#include "hip/tile/elements.h"

namespace hipattn::kernels {

template <DType Type>
class ChunkRotation {
  static constexpr int kLength = kChunkLength<Type>;
  static constexpr int kHalf = kLength / 2;

 public:
  // For the chunk at `column` of `row`, which is a row of `copy.from`.
  HIPATTN_DEVICE ChunkRotation(const RotaryArgs& args, const RowCopy& copy, const Element<Type>* row,
                               int column, int position)
      : args_(args), column_(column), pairs_(copy.rotated_columns / 2), position_(position) {
    const bool chunks_pair_up = pairs_ % (args.interleaved ? kHalf : kLength) == 0;
    if (args.is_aligned && copy.from.access == Access::chunks && chunks_pair_up) {
      read_vectorized(row);
    } else {
      read_elements(row, copy.from.column_stride);
    }
  }

  HIPATTN_DEVICE Chunk<Type> of(const Chunk<Type>& chunk) const {
    float values[kLength];
    HIPATTN_UNROLL
    for (int e = 0; e < kLength; ++e) {
      const float value = to_float<Type>(chunk[e]);
      const float sine = is_first_of_pair(column_ + e) ? -sines_[e] : sines_[e];
      const float rotated = fused_multiply_add(value, cosines_[e], partners_[e] * sine);
      values[e] = column_ + e < 2 * pairs_ ? rotated : value;
    }
    return round_run<Type, kLength>(values);
  }

 private:
  // Whether the column is the x of its pair.
  HIPATTN_DEVICE bool is_first_of_pair(int column) const {
    return args_.interleaved ? column % 2 == 0 : column < pairs_;
  }
  HIPATTN_DEVICE int partner_of(int column) const {
    const int distance = args_.interleaved ? 1 : pairs_;
    return is_first_of_pair(column) ? column + distance : column - distance;
  }
  HIPATTN_DEVICE int64_t angle_index(const AngleTable& table, int column) const {
    const int pair = args_.interleaved ? column / 2 : min_of(column, partner_of(column));
    return position_ * table.position_stride + pair * table.pair_stride;
  }

  // Columns that are not rotated repeat the last one's loads.
  HIPATTN_DEVICE void read_elements(const Element<Type>* row, int64_t column_stride) {
    HIPATTN_UNROLL
    for (int e = 0; e < kLength; ++e) {
      const int column = min_of(column_ + e, 2 * pairs_ - 1);
      partners_[e] = to_float<Type>(row[partner_of(column) * column_stride]);
      cosines_[e] = load_float(args_.cos.data, args_.dtype, angle_index(args_.cos, column));
      sines_[e] = load_float(args_.sin.data, args_.dtype, angle_index(args_.sin, column));
    }
  }

  HIPATTN_DEVICE void read_vectorized(const Element<Type>* row) {
    const auto partners = Chunk<Type>::load(row + (args_.interleaved ? column_ : partner_of(column_)));
    HIPATTN_UNROLL
    for (int e = 0; e < kLength; ++e) {
      const Element<Type> beside = partners[e ^ 1], across = partners[e];
      partners_[e] = to_float<Type>(args_.interleaved ? beside : across);
    }
    if (args_.dtype == Type) {
      read_angles<Type>(args_.cos, cosines_);
      read_angles<Type>(args_.sin, sines_);
    } else {
      read_angles<DType::f32>(args_.cos, cosines_);
      read_angles<DType::f32>(args_.sin, sines_);
    }
  }

  // An interleaved chunk takes each of half as many angles twice.
  template <DType TableType>
  HIPATTN_DEVICE void read_angles(const AngleTable& table, float (&values)[kLength]) const {
    using Angles = Run<TableType, kHalf>;
    const auto* first = static_cast<const Element<TableType>*>(table.data) + angle_index(table, column_);
    const Angles runs[2] = {Angles::load(first), Angles::load(args_.interleaved ? first : first + kHalf)};
    HIPATTN_UNROLL
    for (int e = 0; e < kLength; ++e) {
      const Element<TableType> shared = runs[0][e / 2], own = runs[e / kHalf][e % kHalf];
      values[e] = to_float<TableType>(args_.interleaved ? shared : own);
    }
  }

  const RotaryArgs& args_;
  int column_, pairs_, position_;
  float partners_[kLength], cosines_[kLength], sines_[kLength];
};

}  // namespace hipattn::kernels
