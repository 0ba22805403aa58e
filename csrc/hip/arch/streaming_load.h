// A load of 4, 8 or 16 aligned bytes that are read once, and stay in flight while a loop goes round.
#pragma once

#include "hip/arch/async_copy.h"

namespace hipattn::kernels {

#if HIPATTN_NVIDIA

template <int Words>
struct StreamedWords {
  uint32_t word[Words];

  // L2 evicts them in turn with other lines: evicting them first costs decode 5% on an H100.
  static HIPATTN_DEVICE StreamedWords load(const void* global) {
    const uint64_t policy = CacheHint(/*is_read_once=*/false).policy;
    StreamedWords loaded;
    uint32_t* w = loaded.word;
    if constexpr (Words == 4) {
      asm volatile("ld.global.L1::no_allocate.L2::cache_hint.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4], %5;"
                   : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                   : "l"(global), "l"(policy));
    } else {
      static_assert(Words == 2);
      asm volatile("ld.global.L1::no_allocate.L2::cache_hint.L2::128B.v2.b32 {%0, %1}, [%2], %3;"
                   : "=r"(w[0]), "=r"(w[1])
                   : "l"(global), "l"(policy));
    }
    return loaded;
  }
};

#else

// As a vector: AMD's compiler would move the words of an array between registers, and so wait for them.
template <int Words>
struct StreamedWords {
  Vector<uint32_t, Words> word;

  static HIPATTN_DEVICE StreamedWords load(const void* global) {
    return *static_cast<const StreamedWords*>(global);
  }
};

#endif

}  // namespace hipattn::kernels
