// aiter's order of a page's fp8 keys. Each 16 keys take the bytes that they would unshuffled, but lie there
// as 16 x 16 tiles, one after another along the head:
//
//   | columns 0-15 of key 0, of key 1, ... of key 15 | columns 16-31 of key 0, ... | ...
#pragma once

namespace hipattn::kernels {

inline constexpr int kShuffleSide = 16;

// Where in its page a key starts.
constexpr int shuffled_slot_offset(int slot, int head_size) {
  const int in_tile = slot & (kShuffleSide - 1);
  return (slot - in_tile) * head_size + in_tile * kShuffleSide;
}

// From there.
constexpr int shuffled_column_offset(int column) {
  const int in_tile = column & (kShuffleSide - 1);
  return (column - in_tile) * kShuffleSide + in_tile;
}

}  // namespace hipattn::kernels
