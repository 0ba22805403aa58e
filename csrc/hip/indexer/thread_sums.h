// Prefix sums over a workgroup's threads.
#pragma once

#include "hip/arch/lds_sync.h"

namespace hipattn::kernels {

template <class Word>
struct ThreadSums {
  Word before, total;
};

// The sums of `own` over the threads before this one, and over all. It holds barriers. `wave_words` is LDS,
// with a word for each 32 threads.
template <class Word, int Words>
HIPATTN_DEVICE ThreadSums<Word> sum_over_threads(Word own, uint64_t (&wave_words)[Words]) {
  const auto thread = static_cast<unsigned>(recomputed(thread_index()));
  const auto lane = static_cast<int>(thread % kWaveSize);
  Word through = own;
  HIPATTN_UNROLL
  for (int gap = 1; gap < kWaveSize; gap *= 2) {
    const int peer = (lane - gap) & (kWaveSize - 1);
    Word other = shuffle(static_cast<uint32_t>(through), peer);
    if constexpr (sizeof(Word) == 8) other |= Word{shuffle(static_cast<uint32_t>(through >> 32), peer)} << 32;
    if (lane >= gap) through += other;
  }
  const auto own_wave = static_cast<int>(thread / kWaveSize);
  if (lane == kWaveSize - 1) wave_words[own_wave] = through;
  lds_sync();
  ThreadSums<Word> sums{through - own, 0};
  HIPATTN_UNROLL
  for (int wave = 0; wave < Words * 32 / kWaveSize; ++wave) {
    const auto word = static_cast<Word>(wave_words[wave]);
    sums.total += word;
    if (wave < own_wave) sums.before += word;
  }
  lds_sync();
  return sums;
}

}  // namespace hipattn::kernels
