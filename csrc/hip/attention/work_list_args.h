// What the host passes to the kernel that lists a call's work.
#pragma once

#include "hip/attention/args.h"

namespace hipattn::kernels {

inline constexpr int kWorkListThreads = 256;

// The pieces of one launch.
struct PieceRule {
  int first = 0, end = 0;  // in the list, with room for any lengths
  // A sequence is split if it has twice `keys_in_split`, so all that are have at most `split_pieces`.
  int split_pieces = 1, fewest_keys = 1;

  // From the keys of all tiles. It is rounded up, as a float spares a long division.
  constexpr int keys_in_split(int64_t all_keys) const {
    const float share = static_cast<float>(all_keys) * (1 + 0x1p-20F) / static_cast<float>(split_pieces);
    return max_of(fewest_keys, static_cast<int>(min_of(share, 0x1p30F)) + 1);
  }
};

struct WorkListArgs {
  AttentionArgs inputs;
  WorkList list;
  PieceRule rules[2];  // for the sequences with up to `few_rows` rows, which are one tile, and for the others
  Divisor tile_rows;   // of the others
  int few_rows;
  int entries;  // a packed batch has one more before its sequences, and one after
  int most_splits;
};

// Pieces are sorted into this many classes by their keys.
inline constexpr int kPieceClasses = 16;

struct WorkListCounts {
  int64_t keys_of_waves[2][kWorkListThreads / 32];
  int pieces[2][kPieceClasses], listed[2][kPieceClasses];
  int falling_offsets, partial_tokens;
};

}  // namespace hipattn::kernels
