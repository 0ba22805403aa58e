// Loads 16 bytes of a contiguous row that starts at any element, without waiting for them.
//
// The loads take the four aligned words from the one that holds the first element and, for 16-bit types, the
// last element. Nothing is shifted until the chunk is needed. A chunk that would pass the end of its row is
// loaded from further left, so that no word without an element of the row is read.
#pragma once

#include "hip/tile/elements.h"

namespace hipattn::kernels {

// Returns 1 if the first element is the upper half of its word, and otherwise 0.
template <DType Type>
HIPATTN_DEVICE uint32_t load_unaligned(const Element<Type>* first, Chunk<Type>& words, uint32_t& last) {
  first = add_bytes(first, 0);  // or the compiler would compute both addresses from scratch
  const auto is_odd = static_cast<uint32_t>(reinterpret_cast<uintptr_t>(first)) % 4 / 2;
  const auto* aligned = reinterpret_cast<const uint32_t*>(first - is_odd);
  HIPATTN_UNROLL
  for (int w = 0; w < 4; ++w) words.word[w] = aligned[w];
  if constexpr (element_bytes(Type) == 2) last = first[kChunkLength<Type> - 1];
  return is_odd;
}

// The chunk from what load_unaligned gave, less its first `skipped` elements. Zeros fill its end.
template <DType Type>
HIPATTN_DEVICE Chunk<Type> realign(const Chunk<Type>& words, uint32_t last, uint32_t is_odd, unsigned skipped,
                                   bool exists) {
  constexpr unsigned kPerWord = Chunk<Type>::kPerWord;
  uint32_t moved[7] = {words.word[0], words.word[1], words.word[2], words.word[3], is_odd != 0 ? last : 0};
  HIPATTN_UNROLL
  for (unsigned step = 2; step > 0; --step) {
    HIPATTN_UNROLL
    for (int w = 0; w < 5; ++w) {
      // A choice between the elements themselves would index the array at run time.
      const uint32_t stays = moved[w], comes = moved[w + step];
      moved[w] = (skipped & step * kPerWord) != 0 ? comes : stays;
    }
  }
  const unsigned bits = kPerWord == 2 ? 16 * (skipped % 2 + is_odd) : 0;
  Chunk<Type> chunk;
  HIPATTN_UNROLL
  for (int w = 0; w < 4; ++w) {
    const auto word = static_cast<uint32_t>((uint64_t{moved[w + 1]} << 32 | moved[w]) >> bits);
    chunk.word[w] = exists && skipped < kChunkLength<Type> ? word : 0;
  }
  return chunk;
}

}  // namespace hipattn::kernels
