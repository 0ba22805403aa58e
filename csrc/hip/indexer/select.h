// A radix select of the top keys of a row of scores, with one workgroup for each row or part of a row.
//
// Passes over the scores count 12 bits of their ranks at a time, until the wanted keys lie among few enough
// for LDS. One more pass gathers those, in the order of their keys. They are then sorted, or else counted
// further and filtered. A longer sorted list takes several such rounds, each below the last.
//
// A part's best keys go unsorted, with their scores, into a shorter row for the next launch.
//
//   LDS   [16] a word of each wavefront, [4096] ranks, [4097] counts, a count's result (select_layout.h)
#pragma once

#include "hip/arch/early_start.h"
#include "hip/indexer/select_sort.h"

namespace hipattn::kernels {

class RowSelection {
  static constexpr int kRoundKeys = kSelectCapacity / 2;
  static constexpr int kThreadDigits = kSelectDigits / kSelectThreads;

 public:
  using Args = IndexerSelectArgs;
  static constexpr int kThreads = kSelectThreads;
  static constexpr int kWorkgroupsPerCu = 2;
  static constexpr int kLdsBytes = sizeof(SelectLds);

  static HIPATTN_DEVICE void run(const Args& args, unsigned workgroup, char* lds) {
    const bool is_last = args.kept.keys == nullptr;
    if (!is_last) let_next_kernel_start();
    auto row = static_cast<int>(workgroup);
    const int part = args.parts.take_from(row);
    int batch = row;
    const int token = args.rows.first_token + args.rows.tokens.take_from(batch);
    batch += args.rows.first_batch;
    IndexRange places = args.visibility.of(batch, token);
    HIPATTN_NO_UNROLL
    for (int level = 0; level < args.level; ++level)
      places = {0, kept_by_parts(places.end - places.start, args.part_keys, args.topk)};

    int32_t* out_keys = args.out + batch * args.out_batch_stride + token * args.out_token_stride;
    float* out_scores = nullptr;
    if (!is_last) {
      places.start += min_of(part * args.part_keys.value, places.end - places.start);
      places.end = places.start + min_of(args.part_keys.value, places.end - places.start);
      const int64_t first = row * args.kept.stride + int64_t{part} * args.topk;
      out_keys = args.kept.keys + first;
      out_scores = args.kept.scores + first;
    }
    const int64_t first = row * args.source.stride;
    const RowSelection selection{*reinterpret_cast<SelectLds*>(lds),
                                 {reinterpret_cast<const uint32_t*>(args.source.scores + first), places},
                                 args.level > 0 ? args.source.keys + first : nullptr,
                                 out_keys,
                                 out_scores};
    await_previous_kernel();
    const int listed = min_of(args.topk, places.end - places.start);
    selection.write(listed, is_last && args.sorts);
    if (!is_last) return;
    for (int i = listed + thread_index(); i < args.topk; i += kThreads) out_keys[i] = -1;
  }

 private:
  // The `count` ranks among which the lowest that is wanted lies. Another `above` are wanted.
  struct Band {
    RankRange range;
    int count;
    int above = 0;
    int shift = 64;  // of the last digit that was counted

    HIPATTN_DEVICE int kept() const { return above + count; }
  };

  HIPATTN_DEVICE RowSelection(SelectLds& lds, ScoredRanks row, const int32_t* keys, int32_t* out_keys,
                              float* out_scores)
      : lds_(lds), row_(row), keys_(keys), out_keys_(out_keys), out_scores_(out_scores) {}

  HIPATTN_DEVICE void write(int listed, bool sorts) const {
    const auto hold = [&](int number, uint64_t rank) HIPATTN_LAMBDA { lds_.ranks[number] = rank; };
    RankRange rest;
    HIPATTN_NO_UNROLL
    for (int done = 0; done < listed;) {
      const int wanted = sorts ? min_of(kRoundKeys, listed - done) : listed;
      Band band{rest, row_.places.end - row_.places.start - done};
      narrow(band, row_, wanted, max_of(wanted, kSelectCapacity));
      const RankRange kept{band.range.floor, rest.ceiling};
      if (wanted > kSelectCapacity) {
        return filter_in_order(row_, kept, lds_, [&](int number, uint64_t rank) HIPATTN_LAMBDA {
          put(number, rank, key_of(rank));
        });
      }
      filter_in_order(row_, kept, lds_, hold);
      lds_sync();
      if (sorts) {
        RankSort(lds_, band.kept()).run(wanted);
      } else if (band.kept() > wanted) {
        const HeldRanks held{lds_, {0, band.kept()}};
        narrow(band, held, wanted, wanted);
        filter_in_order(held, {band.range.floor}, lds_, hold);
        lds_sync();
      }
      put_held(done, wanted);
      rest.ceiling = lds_.ranks[wanted - 1] - 1;  // the next round passes a barrier before it writes there
      done += wanted;
    }
  }

  // Counts further digits, until the band and the ranks above it are at most `room`.
  template <class Source>
  HIPATTN_DEVICE void narrow(Band& band, const Source& source, int wanted, int room) const {
    RankRange& range = band.range;
    HIPATTN_NO_UNROLL
    while (band.kept() > room) {
      band.shift = max_of(band.shift - kSelectDigitBits, 0);
      int* own = lds_.counts + phase_thread();
      HIPATTN_UNROLL
      for (int d = 0; d < kThreadDigits; ++d) own[d * kThreads] = 0;
      lds_sync();
      count_digits(source, range, band.shift, lds_);
      lds_sync();
      find_digit(band.above, wanted);
      band.above = lds_.above;
      band.count = lds_.count;
      range.floor += static_cast<uint64_t>(lds_.digit) << band.shift;
      range.ceiling = min_of(range.ceiling, range.floor + ((uint64_t{1} << band.shift) - 1));
    }
  }

  // Leaves in LDS the digit at which the ranks, from the top, come to `wanted`.
  HIPATTN_DEVICE void find_digit(int above, int wanted) const {
    const int first = (kThreads - 1 - phase_thread()) * kThreadDigits;
    uint32_t sum = 0;
    HIPATTN_UNROLL
    for (int d = 0; d < kThreadDigits; ++d) sum += lds_.counts[first + d];
    above += static_cast<int>(sum_over_threads(sum, lds_.wave_words).before);
    if (above < wanted && above + static_cast<int>(sum) >= wanted) {
      int digit = first + kThreadDigits - 1;
      for (; above + lds_.counts[digit] < wanted; --digit) above += lds_.counts[digit];
      lds_.digit = digit;
      lds_.above = above;
      lds_.count = lds_.counts[digit];
    }
    lds_sync();
  }

  HIPATTN_DEVICE int key_of(uint64_t rank) const {
    return keys_ != nullptr ? keys_[place_in(rank)] : place_in(rank);
  }

  HIPATTN_DEVICE void put(int number, uint64_t rank, int key) const {
    out_keys_[number] = key;
    if (out_scores_ != nullptr) out_scores_[number] = score_in(rank);
  }

  HIPATTN_DEVICE void put_held(int first_number, int count) const {
    constexpr int kInFlight = kRoundKeys / kThreads;
    HIPATTN_NO_UNROLL
    for (int first = phase_thread(); first < count; first += kRoundKeys) {
      uint64_t ranks[kInFlight];
      int keys[kInFlight];
      HIPATTN_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        ranks[i] = lds_.ranks[min_of(first + i * kThreads, count - 1)];
        keys[i] = key_of(ranks[i]);
      }
      HIPATTN_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        if (const int at = first + i * kThreads; at < count) put(first_number + at, ranks[i], keys[i]);
      }
    }
  }

  SelectLds& lds_;
  ScoredRanks row_;
  const int32_t* keys_;
  int32_t* out_keys_;
  float* out_scores_;
};

// There is one instance, and its parameters mean nothing.
template <DType, KernelPath, int, int>
struct IndexerSelect : RowSelection {};

}  // namespace hipattn::kernels
