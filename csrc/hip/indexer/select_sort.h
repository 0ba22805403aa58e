// Sorts the ranks in LDS into falling order.
//
// It deals them to 4,096 buckets, which divide the span of their scores' bits evenly. A rank's place is then
// its bucket's start plus the larger ranks in that bucket, of which there are few. Where ties or an outlier
// crowd a bucket, a bitonic sort takes over.
#pragma once

#include "hip/indexer/select_ranks.h"

namespace hipattn::kernels {

class RankSort {
  static constexpr int kThreads = kSelectThreads;
  static constexpr int kThreadRanks = kSelectCapacity / kThreads;
  static constexpr int kThreadBuckets = kSelectDigits / kThreads;
  // A bucket costs its size squared. If all are this large, the two sorts use LDS about as much.
  static constexpr int kCrowd = 128;

 public:
  HIPATTN_DEVICE RankSort(SelectLds& lds, int count) : lds_(lds), count_(count) {}

  // Only the first `wanted` are left in order. It needs a barrier before it, and ends with one.
  HIPATTN_DEVICE void run(int wanted) {
    uint64_t ranks[kThreadRanks];
    int places[kThreadRanks];
    read(ranks);
    HIPATTN_UNROLL
    for (int b = 0; b < kThreadBuckets; ++b) lds_.counts[b * kThreads + thread_] = 0;
    find_span(ranks);
    HIPATTN_UNROLL
    for (int i = 0; i < kThreadRanks; ++i)
      places[i] = has(i) ? count_atomically(&lds_.counts[bucket_of(ranks[i])]) : 0;
    lds_sync();
    if (!find_bucket_starts(wanted)) return sort_bitonically();

    HIPATTN_UNROLL
    for (int i = 0; i < kThreadRanks; ++i) {
      if (has(i)) lds_.ranks[lds_.counts[bucket_of(ranks[i])] + places[i]] = ranks[i];
    }
    lds_sync();
    // Neighbouring lanes now get the same buckets, so they read the same words, and as many.
    read(ranks);
    HIPATTN_UNROLL
    for (int i = 0; i < kThreadRanks; ++i) places[i] = has(i) ? place_of(ranks[i], wanted) : wanted;
    lds_sync();
    HIPATTN_UNROLL
    for (int i = 0; i < kThreadRanks; ++i) {
      if (places[i] < wanted) lds_.ranks[places[i]] = ranks[i];
    }
    lds_sync();
  }

 private:
  HIPATTN_DEVICE bool has(int i) const { return i * kThreads + thread_ < count_; }

  // Those that don't exist repeat the last.
  HIPATTN_DEVICE void read(uint64_t (&ranks)[kThreadRanks]) const {
    HIPATTN_UNROLL
    for (int i = 0; i < kThreadRanks; ++i) ranks[i] = lds_.ranks[min_of(i * kThreads + thread_, count_ - 1)];
  }

  HIPATTN_DEVICE int bucket_of(uint64_t rank) const {
    return static_cast<int>((highest_ - order_in(rank)) >> shift_);
  }

  template <int Peer = 1>
  static HIPATTN_DEVICE uint32_t largest_in_wave(uint32_t own) {
    if constexpr (Peer == kWaveSize) {
      return own;
    } else {
      return largest_in_wave<2 * Peer>(max_of(own, exchange<Peer>(own)));
    }
  }

  HIPATTN_DEVICE void find_span(const uint64_t (&ranks)[kThreadRanks]) {
    uint32_t high = 0, low = ~0U;
    HIPATTN_UNROLL
    for (const uint64_t rank : ranks) {
      high = max_of(high, order_in(rank));
      low = min_of(low, order_in(rank));
    }
    const uint64_t both = uint64_t{largest_in_wave(high)} << 32 | ~largest_in_wave(~low);
    if (lane_index() == 0) lds_.wave_words[thread_ / kWaveSize] = both;
    lds_sync();
    HIPATTN_UNROLL
    for (int wave = 0; wave < kSelectWaves; ++wave) {
      high = max_of(high, static_cast<uint32_t>(lds_.wave_words[wave] >> 32));
      low = min_of(low, static_cast<uint32_t>(lds_.wave_words[wave]));
    }
    highest_ = high;
    shift_ = max_of(highest_set_bit((high - low) | 1) + 1 - kSelectDigitBits, 0);
  }

  // Returns false if a bucket that holds a wanted rank is crowded.
  HIPATTN_DEVICE bool find_bucket_starts(int wanted) const {
    int* own = lds_.counts + thread_ * kThreadBuckets;
    int counts[kThreadBuckets];
    uint32_t sum = 0;
    HIPATTN_UNROLL
    for (int b = 0; b < kThreadBuckets; ++b) sum += counts[b] = own[b];
    if (thread_ == 0) {
      lds_.counts[kSelectDigits] = count_;
      lds_.count = 0;
    }
    auto start = static_cast<int>(sum_over_threads(sum, lds_.wave_words).before);
    HIPATTN_UNROLL
    for (int b = 0; b < kThreadBuckets; ++b) {
      if (counts[b] > kCrowd && start < wanted) count_atomically(&lds_.count);
      own[b] = start;
      start += counts[b];
    }
    lds_sync();
    return lds_.count == 0;
  }

  HIPATTN_DEVICE int place_of(uint64_t rank, int wanted) const {
    const int start = lds_.counts[bucket_of(rank)];
    const int end = start < wanted ? lds_.counts[bucket_of(rank) + 1] : start;
    int place = start;
    HIPATTN_NO_UNROLL
    for (int other = start; other < end; ++other) place += lds_.ranks[other] > rank ? 1 : 0;
    return place;
  }

  HIPATTN_DEVICE void sort_bitonically() const {
    int padded = 1;
    while (padded < count_) padded *= 2;
    for (int i = count_ + thread_; i < padded; i += kThreads) lds_.ranks[i] = 0;
    lds_sync();
    for (int run = 2; run <= padded; run *= 2) {
      for (int gap = run / 2; gap > 0; gap /= 2) {
        for (int pair = thread_; pair < padded / 2; pair += kThreads) {
          const int low = 2 * pair - (pair & (gap - 1));
          const uint64_t first = lds_.ranks[low];
          const uint64_t second = lds_.ranks[low + gap];
          if ((first < second) == ((low & run) == 0)) {
            lds_.ranks[low] = second;
            lds_.ranks[low + gap] = first;
          }
        }
        lds_sync();
      }
    }
  }

  SelectLds& lds_;
  int count_;
  int thread_ = phase_thread();
  uint32_t highest_ = 0;
  int shift_ = 0;
};

}  // namespace hipattn::kernels
