// What the host passes to the kernel that lists a call's work.
#pragma once

#include "hip/attention/args.h"

namespace hipattn::kernels {

inline constexpr int kWorkListThreads = 256;
inline constexpr int kMostListedSplits = 256;

// The pieces of one launch.
struct PieceRule {
  Divisor tile_rows;
  int first, end;  // in the list, with room for any lengths
  // Splitting aims at `enough` pieces, and goes on towards `most` while they have over `long_keys`. No split has
  // fewer than `fewest_keys`.
  int enough, most;
  int fewest_keys, long_keys;

  // From the keys of all tiles. Sequences with twice as many or more are split, into at most `most` pieces in all.
  constexpr int64_t keys_in_split(int64_t all_keys) const {
    const int64_t wanted = clamp_to<int64_t>(ceil_div<int64_t>(all_keys, enough), fewest_keys, long_keys);
    return max_of(wanted, ceil_div<int64_t>(all_keys, most));
  }
};

struct WorkListArgs {
  AttentionArgs inputs;
  WorkList list;
  PieceRule rules[2];  // for the sequences with up to `few_rows` rows, and for the others
  int few_rows;
  int entries;        // a packed batch has one more before its sequences, and one after
  int forced_splits;  // or 0
};

// Three 64-bit counts for each wavefront, twice.
inline constexpr int kWorkListLdsBytes = 2 * kWorkListThreads / 32 * 3 * sizeof(int64_t);

}  // namespace hipattn::kernels
