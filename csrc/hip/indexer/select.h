// A radix select of the top keys of a row of scores, in order, with one workgroup for each row.
//
// A key's rank joins its score's bits to its index, so no two are equal, and the result doesn't depend on the
// order in which threads arrive. Passes over the row count 12 bits of the ranks at a time, until the wanted
// keys lie among few enough to sort. A longer list takes several such rounds, each below the last.
//
//   LDS   while counting   [4096] counts of each digit, then [256] and [16] sums of 16
//         while sorting    [4096] ranks
//         behind both      the number of ranks gathered
#pragma once

#include "hip/indexer/tiles.h"
#include "hip/tile/elements.h"

namespace hipattn::kernels {

// Larger for a larger score, and among equal scores for a lower key. NaN beats every number. Never 0.
HIPATTN_DEVICE uint64_t rank_of(float score, int key) {
  constexpr uint32_t kSign = 0x80000000;
  const uint32_t bits = bit_cast<uint32_t>(score);
  const uint32_t magnitude = bits & ~kSign;
  const uint32_t number = (bits & kSign) != 0 ? kSign - magnitude : kSign + magnitude;
  return uint64_t{magnitude > 0x7f800000 ? ~0U : number} << 32 | ~static_cast<uint32_t>(key);
}

class RowSelection {
  static constexpr int kFan = 16;
  static constexpr int kDigitBits = 12;
  static constexpr int kDigits = 1 << kDigitBits;
  static constexpr int kRoundKeys = kSelectCapacity / 2;

 public:
  using Args = IndexerSelectArgs;
  static constexpr int kThreads = kSelectThreads;
  static constexpr int kWorkgroupsPerCu = 2;
  static constexpr int kLdsBytes = kSelectLdsBytes;

  static HIPATTN_DEVICE void run(const Args& args, unsigned workgroup, char* lds) {
    auto batch = static_cast<int>(workgroup);
    const int token = args.rows.first_token + args.rows.tokens.take_from(batch);
    batch += args.rows.first_batch;
    RowSelection(args.scores + workgroup * args.scores_stride, args.visibility.of(batch, token), lds)
        .write(args.out + batch * args.out_batch_stride + token * args.out_token_stride, args.topk);
  }

 private:
  HIPATTN_DEVICE RowSelection(const float* scores, IndexRange range, char* lds)
      : scores_(scores),
        range_(range),
        ranks_(reinterpret_cast<uint64_t*>(lds)),
        counts_(reinterpret_cast<int*>(lds)) {}

  HIPATTN_DEVICE void write(int32_t* out, int topk) const {
    const int visible = range_.end - range_.start;
    const int listed = min_of(topk, visible);
    uint64_t ceiling = ~uint64_t{0};
    HIPATTN_NO_UNROLL
    for (int done = 0; done < listed; done += kRoundKeys) {
      const int wanted = min_of(kRoundKeys, listed - done);
      sort(gather(find_floor(ceiling, visible - done, wanted), ceiling));
      for (int i = thread_index(); i < wanted; i += kThreads)
        out[done + i] = static_cast<int32_t>(~ranks_[i]);
      ceiling = ranks_[wanted - 1] - 1;
      workgroup_sync();
    }
    for (int i = listed + thread_index(); i < topk; i += kThreads) out[i] = -1;
  }

  // Calls `visit(rank)` for this thread's share of the ranks from `floor` to `ceiling`.
  template <class Visit>
  HIPATTN_DEVICE void scan(uint64_t floor, uint64_t ceiling, const Visit& visit) const {
    constexpr int kInFlight = 8;
    HIPATTN_NO_UNROLL
    for (int first = range_.start + thread_index(); first < range_.end; first += kInFlight * kThreads) {
      float scores[kInFlight];
      HIPATTN_UNROLL
      for (int i = 0; i < kInFlight; ++i) scores[i] = scores_[min_of(first + i * kThreads, range_.end - 1)];
      HIPATTN_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const int key = first + i * kThreads;
        const uint64_t rank = rank_of(scores[i], key);
        if (key < range_.end && rank >= floor && rank <= ceiling) visit(rank);
      }
    }
  }

  // Of the `count` ranks up to `ceiling`, the floor has at least `wanted` above it, and few enough to sort.
  HIPATTN_DEVICE uint64_t find_floor(uint64_t ceiling, int count, int wanted) const {
    const int room = max_of(2 * power_of_two_from(wanted), kThreads);
    uint64_t floor = 0;
    int above = 0;  // the ranks above `ceiling` that this round has passed
    HIPATTN_NO_UNROLL
    for (int shift = 64; above + count > room;) {
      shift = max_of(shift - kDigitBits, 0);
      count_digits(floor, ceiling, shift);
      int digit = 0;
      for (int level = 2; level >= 0; --level) {
        const int* counts = counts_at(level);
        for (digit = (digit + 1) * kFan - 1; above + counts[digit] < wanted; --digit) above += counts[digit];
      }
      count = counts_[digit];
      floor += static_cast<uint64_t>(digit) << shift;
      ceiling = min_of(ceiling, floor + ((uint64_t{1} << shift) - 1));
      workgroup_sync();
    }
    return floor;
  }

  // Level 0 counts each digit, and each higher level sums kFan entries of the one below.
  HIPATTN_DEVICE int* counts_at(int level) const {
    return counts_ + (level > 0 ? kDigits : 0) + (level > 1 ? kDigits / kFan : 0);
  }

  HIPATTN_DEVICE void count_digits(uint64_t floor, uint64_t ceiling, int shift) const {
    for (int digit = thread_index(); digit < kDigits; digit += kThreads) counts_[digit] = 0;
    workgroup_sync();
    scan(floor, ceiling,
         [&](uint64_t rank) HIPATTN_LAMBDA { count_atomically(&counts_[(rank - floor) >> shift]); });
    workgroup_sync();
    for (int level = 1, entries = kDigits / kFan; level <= 2; ++level, entries /= kFan) {
      if (const int entry = thread_index(); entry < entries) {
        int sum = 0;
        for (int i = 0; i < kFan; ++i) sum += counts_at(level - 1)[entry * kFan + i];
        counts_at(level)[entry] = sum;
      }
      workgroup_sync();
    }
  }

  // Returns the number of ranks, after padding with zeros to a power of two.
  HIPATTN_DEVICE int gather(uint64_t floor, uint64_t ceiling) const {
    int* count = reinterpret_cast<int*>(ranks_ + kSelectCapacity);
    if (thread_index() == 0) *count = 0;
    workgroup_sync();
    scan(floor, ceiling, [&](uint64_t rank) HIPATTN_LAMBDA { ranks_[count_atomically(count)] = rank; });
    workgroup_sync();
    const int padded = power_of_two_from(*count);
    for (int i = *count + thread_index(); i < padded; i += kThreads) ranks_[i] = 0;
    workgroup_sync();
    return padded;
  }

  // A bitonic sort, into falling order.
  HIPATTN_DEVICE void sort(int count) const {
    for (int run = 2; run <= count; run *= 2) {
      for (int gap = run / 2; gap > 0; gap /= 2) {
        for (int pair = thread_index(); pair < count / 2; pair += kThreads) {
          const int low = 2 * pair - (pair & (gap - 1));
          const uint64_t first = ranks_[low];
          const uint64_t second = ranks_[low + gap];
          if ((first < second) == ((low & run) == 0)) {
            ranks_[low] = second;
            ranks_[low + gap] = first;
          }
        }
        workgroup_sync();
      }
    }
  }

  static HIPATTN_DEVICE int power_of_two_from(int count) {
    int power = 1;
    while (power < count) power *= 2;
    return power;
  }

  const float* scores_;
  IndexRange range_;
  uint64_t* ranks_;
  int* counts_;
};

// There is one instance, and its parameters mean nothing.
template <DType, KernelPath, int, int>
struct IndexerSelect : RowSelection {};

}  // namespace hipattn::kernels
