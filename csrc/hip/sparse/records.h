// DeepSeek's fp8 records of a key. A record holds `codes` e4m3 values with a scale for every few, and then
// the key's last 64 columns in bfloat16.
//
//   V3.2   each token   512 codes | 4 float32 scales | 64 bfloat16
//   V4     each page    its tokens' 448 codes | 64 bfloat16; and then their 7 e8m0 scales | a spare byte
#pragma once

#include "hip/attention/args.h"

namespace hipattn::kernels {

struct RecordLayout {
  int head_size, bytes;
  int codes, log2_codes_in_scale;

  static constexpr int kRotaryColumns = 64;
  static constexpr int kV4RowBytes = 576, kV4ScaleBytes = 8;

  constexpr bool is_v4() const { return bytes == kV4RowBytes + kV4ScaleBytes; }

  // Where a token's parts start, in bytes from `slot * bytes` of its page read row after row.
  constexpr int first_code(int slot) const { return is_v4() ? -kV4ScaleBytes * slot : 0; }
  constexpr int first_rotary(int slot) const { return first_code(slot) + (is_v4() ? codes : codes + 16); }
  constexpr int first_scale(int slot, int page_size) const {
    return is_v4() ? kV4RowBytes * (page_size - slot) : codes;
  }

  // The same byte, for a cache of any strides: in elements from the start of the token's row.
  constexpr int64_t strided(int byte, int64_t row_stride, int64_t column_stride) const {
    const int row = (byte >= 0 ? byte : byte - bytes + 1) / bytes;
    return row * row_stride + (byte - row * bytes) * column_stride;
  }
};

inline constexpr RecordLayout kV32Record{576, 656, 512, 7};
inline constexpr RecordLayout kV4Record{512, 584, 448, 6};

// So that a page's bytes can be counted in `int`.
inline constexpr int kLargestRecordPage = 1 << 20;

// By fields, since a choice between the two objects would load them from memory.
constexpr RecordLayout record_layout(int64_t head_size) {
  const bool is_v4 = head_size == kV4Record.head_size;
  return {is_v4 ? kV4Record.head_size : kV32Record.head_size, is_v4 ? kV4Record.bytes : kV32Record.bytes,
          is_v4 ? kV4Record.codes : kV32Record.codes,
          is_v4 ? kV4Record.log2_codes_in_scale : kV32Record.log2_codes_in_scale};
}

struct RecordAppendArgs {
  HeadsView keys, cache;  // the keys' positions are tokens
  const void* slots;
  int64_t slot_stride;
  bool has_long_slots;
  int head_size, capacity;
  Divisor page_size;
  bool has_whole_chunks;
};

inline constexpr int kRecordAppendThreads = 64;

}  // namespace hipattn::kernels
