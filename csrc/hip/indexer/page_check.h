// Voids the results of each sequence that sees a key with no place in the cache: its page does not exist, or
// the table does not reach it. This runs after the other kernels, whose blocks each know too few of a row's
// pages. A block checks one part of a sequence's table.
//
//   LDS   the number of threads that found a fault
#pragma once

#include "hip/arch/early_start.h"
#include "hip/indexer/tiles.h"
#include "hip/tile/elements.h"

namespace hipattn::kernels {

class PageCheck {
 public:
  using Args = IndexerPageCheckArgs;
  static constexpr int kThreads = kPageCheckThreads;
  static constexpr int kWorkgroupsPerCu = 2;
  static constexpr int kLdsBytes = kChunkBytes;

  static HIPATTN_DEVICE void run(const Args& args, unsigned block, char* lds) {
    auto batch = static_cast<int>(block);
    const int part = args.parts.take_from(batch);
    int* faults = reinterpret_cast<int*>(lds);
    if (thread_index() == 0) *faults = 0;
    workgroup_sync();
    const KeyRange seen = seen_keys(args, batch);
    if (seen.end > args.reach ? part == 0 : finds_missing_page(args, batch, part, seen))
      count_atomically(faults);
    workgroup_sync();
    await_previous_kernel();
    if (*faults > 0) void_sequence(args, batch);
  }

 private:
  // The whole wave must call it.
  static HIPATTN_DEVICE KeyRange seen_keys(const Args& args, int batch) {
    KeyRange seen{};
    HIPATTN_NO_UNROLL
    for (int token = lane_index(); token < args.tokens; token += kWaveSize)
      seen = seen.spanning(args.visibility.of(batch, token));
    return spanning_lanes<1>(seen);
  }

  template <int Peer>
  static HIPATTN_DEVICE KeyRange spanning_lanes(KeyRange own) {
    if constexpr (Peer == kWaveSize) {
      return own;
    } else {
      const auto of_peer = [](int key) HIPATTN_LAMBDA { return static_cast<int>(exchange<Peer>(key)); };
      return spanning_lanes<2 * Peer>(own.spanning({of_peer(own.start), of_peer(own.end)}));
    }
  }

  // Among this thread's share of the part.
  static HIPATTN_DEVICE bool finds_missing_page(const Args& args, int batch, int part, KeyRange seen) {
    const KeyArgs& keys = args.keys;
    const int end = min_of(seen.end, args.scored_keys);
    if (seen.start >= end) return false;
    const int first = keys.page_size.quotient(seen.start);
    const int last = keys.page_size.quotient(end - 1);
    const int own = part * kPageCheckEntries + thread_index();
    bool is_missing = false;
    HIPATTN_UNROLL
    for (int index = 0; index < kPageCheckEntries; index += kThreads) {
      const int entry = clamp_to(own + index, first, last);
      const bool exists = keys.has_page(*keys.block_table.address<int32_t>(batch, entry));
      is_missing |= !exists && entry == own + index;
    }
    return is_missing;
  }

  // Several blocks may do this at once, and write the same values.
  static HIPATTN_DEVICE void void_sequence(const Args& args, int batch) {
    constexpr int32_t kNanBits = 0x7fc00000;
    HIPATTN_NO_UNROLL
    for (int token = 0; token < args.tokens; ++token) {
      const KeyRange range =
          args.holds_lists ? KeyRange{0, args.out_columns} : args.visibility.of(batch, token);
      int32_t* row = args.out + batch * args.out_batch_stride + token * args.out_token_stride;
      const int end = min_of(range.end, args.out_columns);
      for (int column = min_of(range.start, end) + thread_index(); column < end; column += kThreads)
        row[column] = args.holds_lists ? -1 : kNanBits;
    }
  }
};

// There is one instance, and its parameters mean nothing.
template <DType, KernelPath, int, int>
struct IndexerPageCheck : PageCheck {};

}  // namespace hipattn::kernels
