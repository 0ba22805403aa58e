// Invalidates the results of each sequence that sees a key with no place in the cache: its page does not
// exist, or the table is too short for it. This runs after the other kernels, whose workgroups each know too
// few of a row's pages. Each wavefront checks its own part of a sequence's table, and uses no LDS.
#pragma once

#include "hip/arch/early_start.h"
#include "hip/indexer/tiles.h"
#include "hip/tile/missing_page.h"

namespace hipattn::kernels {

class PageCheck {
  static constexpr int kWaves = kPageCheckThreads / kWaveSize;
  static constexpr int kWaveEntries = kPageCheckEntries / kWaves;

 public:
  using Args = IndexerPageCheckArgs;
  static constexpr int kThreads = kPageCheckThreads;
  static constexpr int kWorkgroupsPerCu = 2;

  static HIPATTN_DEVICE void run(const Args& args, unsigned workgroup, char* /*lds*/) {
    auto batch = static_cast<int>(workgroup);
    const int part = args.parts.take_from(batch) * kWaves + wave_index();
    const IndexRange seen = seen_keys(args, batch);
    const bool is_invalid =
        seen.end > args.table_capacity ? part == 0 : finds_missing_page(args, batch, part, seen);
    await_previous_kernel();
    if (is_invalid) invalidate_sequence(args, batch);
  }

 private:
  // The whole wavefront must call it.
  static HIPATTN_DEVICE IndexRange seen_keys(const Args& args, int batch) {
    IndexRange seen{};
    HIPATTN_NO_UNROLL
    for (int token = lane_index(); token < args.tokens; token += kWaveSize)
      seen = seen.spanning(args.visibility.of(batch, token));
    return spanning_lanes<1>(seen);
  }

  template <int Peer>
  static HIPATTN_DEVICE IndexRange spanning_lanes(IndexRange own) {
    if constexpr (Peer == kWaveSize) {
      return own;
    } else {
      const auto of_peer = [](int key) HIPATTN_LAMBDA { return static_cast<int>(exchange<Peer>(key)); };
      return spanning_lanes<2 * Peer>(own.spanning({of_peer(own.start), of_peer(own.end)}));
    }
  }

  static HIPATTN_DEVICE bool finds_missing_page(const Args& args, int batch, int part, IndexRange seen) {
    const KeyArgs& keys = args.keys;
    const int end = min_of(seen.end, args.scored_keys);
    if (seen.start >= end) return false;
    const int first = max_of(keys.page_size.quotient(seen.start), part * kWaveEntries);
    const int last = min_of(keys.page_size.quotient(end - 1), (part + 1) * kWaveEntries - 1);
    return first <= last && names_missing_page(first, last, keys.pages, [&](int entry) HIPATTN_LAMBDA {
             return *keys.block_table.address<int32_t>(batch, entry);
           });
  }

  // Several wavefronts may do this at once, and write the same values.
  static HIPATTN_DEVICE void invalidate_sequence(const Args& args, int batch) {
    constexpr int32_t kNanBits = 0x7fc00000;
    HIPATTN_NO_UNROLL
    for (int token = 0; token < args.tokens; ++token) {
      const IndexRange range =
          args.holds_lists ? IndexRange{0, args.out_columns} : args.visibility.of(batch, token);
      int32_t* row = args.out + batch * args.out_batch_stride + token * args.out_token_stride;
      const int end = min_of(range.end, args.out_columns);
      for (int column = min_of(range.start, end) + lane_index(); column < end; column += kWaveSize)
        row[column] = args.holds_lists ? -1 : kNanBits;
    }
  }
};

// There is one instance, and its parameters mean nothing.
template <DType, KernelPath, int, int>
struct IndexerPageCheck : PageCheck {};

}  // namespace hipattn::kernels
