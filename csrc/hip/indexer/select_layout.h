// The selection kernel's sizes and LDS, which the host's plans and the kernel both read.
#pragma once

#include "hip/tile/layout.h"

namespace hipattn::kernels {

inline constexpr int kSelectThreads = 512;
inline constexpr int kSelectRuns = 4;  // the 16-byte loads of a thread in each step of a pass
inline constexpr int kSelectStepKeys = kSelectThreads * kSelectRuns * kChunkBytes / int{sizeof(float)};
inline constexpr int kSelectCapacity = kSelectThreads * kSelectRuns * kChunkBytes / int{sizeof(uint64_t)};
inline constexpr int kSelectDigitBits = 12;
inline constexpr int kSelectDigits = 1 << kSelectDigitBits;

struct alignas(kChunkBytes) SelectLds {
  uint64_t wave_words[kSelectThreads / 32];  // through which the wavefronts combine their results
  uint64_t ranks[kSelectCapacity];
  int counts[kSelectDigits + 1];  // of each digit. The sort makes them the buckets' bounds.
  int digit, above, count;        // where the last count found the lowest rank that is wanted
};

}  // namespace hipattn::kernels
