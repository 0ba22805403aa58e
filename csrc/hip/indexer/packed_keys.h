// Keys and scales in a packed or shuffled cache with any strides.
//
// Read row after row, a page's bytes are its keys and then their scales. A row is longer than a key, so a key
// lies in one row or two, and has at most one jump in memory:
//
//   row 0   | key 0            | key 1 ...
//   row 1   | ... key 1    | key 2 ...
//
// In a shuffled page, the same holds for each 16 columns of a key.
#pragma once

#include "hip/indexer/args.h"
#include "hip/indexer/shuffled_pages.h"
#include "hip/tile/elements.h"

namespace hipattn::kernels {

// A key's offset in k and its columns before the jump, in the one word that LDS has for a key.
class PackedKeyPlace {
  static constexpr int kColumnBits = 9;
  static constexpr int kMostColumns = (1 << kColumnBits) - 1;  // more than any head size

 public:
  static HIPATTN_DEVICE int64_t of(const KeyArgs& keys, int page, int slot, int head_size) {
    // Each piece of a shuffled key has a place of its own, which `of_piece` finds from these two.
    if (keys.is_shuffled) return int64_t{page} << 32 | shuffled_slot_offset(slot, head_size);
    return of_byte(keys, page, slot * head_size);
  }

  // Of the 16 columns from `column`, in a shuffled key.
  static HIPATTN_DEVICE int64_t of_piece(const KeyArgs& keys, int64_t key, int column) {
    return of_byte(keys, static_cast<int>(key >> 32), static_cast<int>(key) + shuffled_column_offset(column));
  }

  static HIPATTN_DEVICE int64_t offset(int64_t place) { return place >> kColumnBits; }
  static HIPATTN_DEVICE int columns_before_jump(int64_t place) {
    return static_cast<int>(place) & kMostColumns;
  }

 private:
  static HIPATTN_DEVICE int64_t of_byte(const KeyArgs& keys, int page, int byte) {
    int row = byte;
    const int column = keys.packed_row.take_from(row);
    const int64_t offset = keys.k.offset(page, row) + column * keys.k.stride[2];
    return offset << kColumnBits | min_of(keys.packed_row.value - column, kMostColumns);
  }
};

// By bytes, as a scale may lie anywhere, and in two rows.
HIPATTN_DEVICE float packed_scale(const KeyArgs& keys, int page, int slot) {
  constexpr int kBytes = sizeof(float);
  uint32_t bits = 0;
  HIPATTN_UNROLL
  for (int byte = 0; byte < kBytes; ++byte) {
    int row = keys.packed_scales_at + slot * kBytes + byte;
    const int column = keys.packed_row.take_from(row);
    bits |= uint32_t{keys.k.address<uint8_t>(page, row)[column * keys.k.stride[2]]} << (8 * byte);
  }
  return bit_cast<float>(bits);
}

// It gathers chunks as a TileSource does, in loads of `Unit`: words where `has_aligned_words`, or else bytes.
template <DType Stored, class Unit>
struct PackedKeySource {
  const KeyArgs& keys;
  const int64_t* places;
  int first_column, columns;  // of the whole key

  // Units past the end repeat the last one's load and are then zeroed, so that no branch lies between loads.
  HIPATTN_DEVICE Chunk<Stored> gather(int row, int column) const {
    constexpr int kUnit = sizeof(Unit);
    Chunk<Stored> chunk{};
    column += first_column;
    if (column >= columns) return chunk;
    const int64_t stride = kUnit == 1 ? keys.k.stride[2] : 1;
    const int64_t jump = keys.k.stride[1] - keys.packed_row.value * stride;
    int64_t place = places[row];
    int end = columns;
    if (keys.is_shuffled) {
      place = PackedKeyPlace::of_piece(keys, place, column & -kShuffleSide);
      column &= kShuffleSide - 1;
      end = kShuffleSide;
    }
    const uint8_t* key = static_cast<const uint8_t*>(keys.k.data) + PackedKeyPlace::offset(place);
    const auto unit_at = [&](int byte) HIPATTN_LAMBDA {
      const int at = min_of(column + byte, end - kUnit);
      const int64_t offset = at * stride + (at < PackedKeyPlace::columns_before_jump(place) ? 0 : jump);
      const uint32_t unit = *reinterpret_cast<const Unit*>(key + offset);
      return column + byte < end ? unit : 0;
    };
    // Unrolled, the loads of bytes would take gfx11's kernel past the reach of a short branch.
    HIPATTN_NO_UNROLL
    for (int byte = 0; byte < 4; byte += kUnit) {
      HIPATTN_UNROLL
      for (int word = 0; word < 4; ++word) chunk.word[word] |= unit_at(4 * word + byte) << (8 * byte);
    }
    return chunk;
  }
};

}  // namespace hipattn::kernels
