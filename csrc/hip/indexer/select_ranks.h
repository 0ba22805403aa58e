// Ranks, and a workgroup's passes over them.
//
// A rank joins a score's bits to its place in the row, so no two are equal, and no result depends on the
// order in which threads arrive. In each step of a pass, a thread takes four runs of 16 bytes:
//
//   | run 0: thread 0, 1, ... 511 | run 1: thread 0, 1, ... 511 | run 2 | run 3 |
#pragma once

#include "hip/indexer/args.h"
#include "hip/indexer/select_layout.h"
#include "hip/indexer/thread_sums.h"
#include "hip/tile/elements.h"

namespace hipattn::kernels {

inline constexpr int kSelectWaves = kSelectThreads / kWaveSize;
inline constexpr uint32_t kSignBit = 0x80000000;
inline constexpr uint32_t kInfinityBits = 0x7f800000;

// Each phase starts from this. Otherwise all their addresses are computed before the outermost loop, and
// spill.
HIPATTN_DEVICE int phase_thread() { return recomputed(thread_index()); }

// The high word of a rank. It is larger for a larger score, and NaN beats every number.
HIPATTN_DEVICE uint32_t order_of(uint32_t score_bits) {
  const uint32_t magnitude = score_bits & ~kSignBit;
  const uint32_t number = (score_bits & kSignBit) != 0 ? kSignBit - magnitude : score_bits | kSignBit;
  return magnitude > kInfinityBits ? ~0U : number;
}

// Among equal scores, the lower place has the larger rank.
HIPATTN_DEVICE uint64_t rank_of(uint32_t order, int place) {
  return uint64_t{order} << 32 | ~static_cast<uint32_t>(place);
}
HIPATTN_DEVICE uint32_t order_in(uint64_t rank) { return static_cast<uint32_t>(rank >> 32); }
HIPATTN_DEVICE int place_in(uint64_t rank) { return static_cast<int>(~static_cast<uint32_t>(rank)); }
// A score of the same order.
HIPATTN_DEVICE float score_in(uint64_t rank) {
  const uint32_t order = order_in(rank);
  return bit_cast<float>(order >= kSignBit ? order - kSignBit : (kSignBit - order) | kSignBit);
}

// By default, all ranks. What pads a step has the order 0, which lies below that of -inf.
struct RankRange {
  uint64_t floor = uint64_t{kSignBit - kInfinityBits} << 32;
  uint64_t ceiling = ~uint64_t{0};

  // Whether scores alone decide what it holds, as they do until ties must be parted. That takes half the
  // work.
  HIPATTN_DEVICE bool ignores_places() const {
    return static_cast<uint32_t>(floor) == 0 && static_cast<uint32_t>(ceiling) == ~0U;
  }
  HIPATTN_DEVICE bool holds_order(uint32_t order) const {
    return order - order_in(floor) <= order_in(ceiling) - order_in(floor);
  }
  HIPATTN_DEVICE bool holds(uint64_t rank) const { return rank - floor <= ceiling - floor; }
};

// Where a thread's `index`th rank of a step lies, from its first.
template <int Run>
constexpr int step_offset(int index) {
  return index / Run * kSelectThreads * Run + index % Run;
}

// The ranks of some scores in memory.
struct ScoredRanks {
  static constexpr int kRun = kChunkLength<DType::f32>;
  static constexpr int kCount = kSelectRuns * kRun;

  struct Step {
    uint32_t orders[kCount];
    int first;

    HIPATTN_DEVICE uint64_t operator[](int index) const {
      return rank_of(orders[index], first + step_offset<kRun>(index));
    }
    // Keeps the compiler from holding every place in a register until its next use.
    HIPATTN_DEVICE void forget_places() { first = recomputed(first); }
  };

  const uint32_t* scores;
  IndexRange places;

  HIPATTN_DEVICE Step load(int start) const {
    Step step;
    step.first = start + phase_thread() * kRun;
    if (start + kSelectStepKeys <= places.end &&
        reinterpret_cast<uintptr_t>(scores + start) % kChunkBytes == 0) {
      HIPATTN_UNROLL
      for (int index = 0; index < kCount; index += kRun) {
        const auto chunk = Chunk<DType::f32>::load(scores + step.first + step_offset<kRun>(index));
        HIPATTN_UNROLL
        for (int e = 0; e < kRun; ++e) step.orders[index + e] = order_of(chunk[e]);
      }
    } else {
      // Those past the end repeat the last one's load, so that all are in flight at once.
      const int last = places.end - 1 - start;
      HIPATTN_UNROLL
      for (int index = 0; index < kCount; ++index) {
        const int at = step.first - start + step_offset<kRun>(index);
        const uint32_t bits = *add_bytes(scores + start, min_of(at, last) * sizeof(float));
        step.orders[index] = order_of(bits) & (at <= last ? ~0U : 0);
      }
    }
    step.forget_places();
    return step;
  }
};

// Ranks in LDS. One step takes them all.
struct HeldRanks {
  static constexpr int kRun = kChunkBytes / sizeof(uint64_t);
  static constexpr int kCount = kSelectRuns * kRun;

  struct Step {
    uint64_t ranks[kCount];

    HIPATTN_DEVICE uint64_t operator[](int index) const { return ranks[index]; }
    HIPATTN_DEVICE void forget_places() {}
  };

  const SelectLds& lds;
  IndexRange places;

  HIPATTN_DEVICE Step load(int /*start*/) const {
    const int first = phase_thread() * kRun;
    Step step;
    HIPATTN_UNROLL
    for (int index = 0; index < kCount; ++index) {
      const int place = first + step_offset<kRun>(index);
      step.ranks[index] = place < places.end ? lds.ranks[place] : 0;
    }
    return step;
  }
};

template <class Source, class Use>
HIPATTN_DEVICE void for_each_step(const Source& source, const Use& use) {
  HIPATTN_NO_UNROLL
  for (int start = source.places.start; start < source.places.end; start += kSelectThreads * Source::kCount)
    use(source.load(start));
}

// Counts the ranks that `range` holds, by their bits from `shift` up, less the floor's.
template <class Source>
HIPATTN_DEVICE void count_digits(const Source& source, RankRange range, int shift, SelectLds& lds) {
  for_each_step(source, [&](const auto& step) HIPATTN_LAMBDA {
    if (shift >= 32 && range.ignores_places()) {
      HIPATTN_UNROLL
      for (int index = 0; index < Source::kCount; ++index) {
        if (const uint32_t order = order_in(step[index]); range.holds_order(order))
          count_atomically(&lds.counts[(order - order_in(range.floor)) >> (shift - 32)]);
      }
    } else {
      HIPATTN_UNROLL
      for (int index = 0; index < Source::kCount; ++index) {
        if (range.holds(step[index]))
          count_atomically(&lds.counts[static_cast<uint32_t>((step[index] - range.floor) >> shift)]);
      }
    }
  });
}

// Numbers the ranks that `range` holds in the source's order, and calls `put(number, rank)` for each. The
// whole workgroup has read a step before any of it is put.
template <class Source, class Put>
HIPATTN_DEVICE void filter_in_order(const Source& source, RankRange range, SelectLds& lds, const Put& put) {
  // One sum serves all four runs, whose counts take 16 bits each.
  constexpr int kBits = 64 / kSelectRuns;
  constexpr int kRun = Source::kRun;
  const auto of_run = [](uint64_t counts, int run) HIPATTN_LAMBDA {
    return static_cast<int>(counts >> (run * kBits) & ((1 << kBits) - 1));
  };
  int done = 0;
  for_each_step(source, [&](auto step) HIPATTN_LAMBDA {
    uint32_t held = 0;  // a bit for each rank
    if (range.ignores_places()) {
      HIPATTN_UNROLL
      for (int index = 0; index < Source::kCount; ++index)
        held |= range.holds_order(order_in(step[index])) ? 1U << index : 0;
    } else {
      HIPATTN_UNROLL
      for (int index = 0; index < Source::kCount; ++index) held |= range.holds(step[index]) ? 1U << index : 0;
    }
    uint64_t counts = 0;
    HIPATTN_UNROLL
    for (int run = 0; run < kSelectRuns; ++run)
      counts |= uint64_t{count_set_bits(held >> (run * kRun) & ((1U << kRun) - 1))} << (run * kBits);
    const auto sums = sum_over_threads(counts, lds.wave_words);
    step.forget_places();
    HIPATTN_UNROLL
    for (int run = 0; run < kSelectRuns; ++run) {
      int number = done + of_run(sums.before, run);
      HIPATTN_UNROLL
      for (int index = run * kRun; index < (run + 1) * kRun; ++index) {
        if ((held >> index & 1) != 0) put(number++, step[index]);
      }
      done += of_run(sums.total, run);
    }
  });
}

}  // namespace hipattn::kernels
