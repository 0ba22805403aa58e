// What the host passes to the rotary embedding's kernel. hipattn/rotary.h says what the tensors mean.
#pragma once

#include "hip/kv_cache/args.h"

namespace hipattn::kernels {

inline constexpr int kRotationThreads = 256;

// Rows are counted in the order [batch, token, head].
struct RotationArgs {
  HeadsView x, out;
  RotaryArgs tables;
  SlotList first_positions;
  TableView<int32_t> offsets;
  int sequences;
  int rows, columns, pairs;
  Divisor heads, tokens;
  int rotating_threads;  // of a row. Its other threads copy.
  Divisor row_threads;
  bool has_whole_chunks;  // all four tensors are aligned, and the rotated columns are whole pairs of chunks
  bool conjugate;
};

}  // namespace hipattn::kernels
