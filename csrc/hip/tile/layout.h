// The sizes of tiles in LDS. Host plans and kernels both read them here, so that they can't disagree.
#pragma once

#include "hipattn/types.h"

namespace hipattn::kernels {

inline constexpr int kChunkBytes = 16;  // the widest load

// In elements. Within it, a tile's rows lie less than 2^31 bytes apart (see load_or_zeros.h).
inline constexpr int64_t kMaxWholeRowStride = int64_t{1} << 22;

template <class Number>
constexpr Number ceil_div(Number count, Number step) {
  return (count + step - 1) / step;
}
template <class Number>
constexpr Number min_of(Number a, Number b) {
  return b < a ? b : a;
}
template <class Number>
constexpr Number max_of(Number a, Number b) {
  return a < b ? b : a;
}
template <class Number>
constexpr Number clamp_to(Number value, Number low, Number high) {
  return min_of(max_of(value, low), high);
}

// The widest loads that a tensor's address and strides allow, where a tile's columns are its inner dimension.
enum class Access : uint8_t {
  chunks,         // rows are contiguous and start on 16-byte boundaries
  along_rows,     // single elements, with neighbours in a row closest in memory
  along_columns,  // single elements, with neighbours in a column closest in memory
};

// The index of a tile that products sum over.
enum class Sum : uint8_t { over_columns, over_rows, over_either };

struct ProductKind {
  Family family;
  KernelPath path;
  DType dtype;

  // A matrix kernel compiled for a target without matrix units gets the scalar product, never an empty body.
  constexpr bool is_matrix() const { return path != KernelPath::scalar && has_matrix_product(family, dtype); }
  // No plan chooses such a kernel, so its tiles are those that compile soonest.
  constexpr bool lacks_matrix_units() const { return path == KernelPath::matrix && !is_matrix(); }
  constexpr bool reads_across_rows() const { return is_matrix() && family == Family::nvidia; }
  constexpr bool keeps_resident_in_registers() const { return is_matrix() && family != Family::nvidia; }
  // gfx90a's matrix units read a subnormal fp16 as 0.
  constexpr bool flushes_subnormals() const {
    return is_matrix() && family == Family::cdna2 && dtype == DType::f16;
  }

  // In elements. The padding moves each row to other banks.
  constexpr int pitch(int columns) const {
    return columns + (is_matrix() && is_cdna(family) ? 2 : 1) * kChunkBytes / element_bytes(dtype);
  }
  // AMD's atoms read rows that lie 8 apart together, and a transposing loader writes them together. No pitch
  // parts those, so a gap follows every few rows.
  constexpr int rows_between_gaps() const { return family == Family::cdna4 ? 16 : 8; }
  constexpr int gap_bytes() const {
    if (!is_matrix() || family == Family::nvidia) return 0;
    return family == Family::cdna4 ? 128 : family == Family::rdna3 ? 64 : 32;
  }
  constexpr int padded_bytes(int rows, int columns) const {
    return rows * pitch(columns) * element_bytes(dtype) + rows / rows_between_gaps() * gap_bytes();
  }

  // With the gaps alone.
  constexpr int unpadded_bytes(int rows, int columns) const {
    return rows * columns * element_bytes(dtype) + rows / rows_between_gaps() * gap_bytes();
  }

  constexpr bool stores_row_major(Sum sum) const { return sum != Sum::over_rows || reads_across_rows(); }
  constexpr bool stores_transposed(Sum sum) const { return sum != Sum::over_columns && !reads_across_rows(); }

  // Of an LdsTile.
  constexpr int tile_bytes(int rows, int columns, Sum sum) const {
    return (stores_row_major(sum) ? padded_bytes(rows, columns) : 0) +
           (stores_transposed(sum) ? padded_bytes(columns, rows) : 0);
  }
  // Of a ResidentOperand.
  constexpr int resident_bytes(int rows, int depth) const {
    return keeps_resident_in_registers() ? 0 : padded_bytes(rows, depth);
  }
  // Of the scratch that `as_operand` needs for this many rows.
  constexpr int scratch_bytes(int rows, int depth) const {
    return is_matrix() ? 0 : padded_bytes(rows, depth);
  }
};

}  // namespace hipattn::kernels
