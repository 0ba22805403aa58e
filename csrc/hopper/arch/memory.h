// Loads and stores that only the Hopper kernels use.
#pragma once

#include "hip/arch/async_copy.h"

namespace hipattn::kernels {

// One instruction. The compiler would take two, or keep each multiple of the stride in registers.
HIPATTN_DEVICE char* add_strides(const char* first, uint32_t stride, uint32_t count) {
  char* sum;
  asm("{ .reg .u32 low, high; mov.b64 {low, high}, %3; mad.lo.cc.u32 low, %1, %2, low; "
      "madc.hi.u32 high, %1, %2, high; mov.b64 %0, {low, high}; }"
      : "=l"(sum)
      : "r"(stride), "r"(count), "l"(first));
  __builtin_assume(__isGlobal(sum));
  return sum;
}

// 16 bits, in the low half of a word.
HIPATTN_DEVICE uint32_t load_half_word(const void* global, CacheHint hint) {
  uint32_t word;
  asm volatile("ld.global.nc.L2::cache_hint.L2::128B.u16 %0, [%1], %2;"
               : "=r"(word)
               : "l"(global), "l"(hint.policy));
  return word;
}

// Stores four 8x8 matrices of 16 bits to LDS, one from each word. Lane l holds the pair at row l / 4 and
// column 2 * (l % 4) of each. Its `address` takes row l % 8 of matrix l / 8, or that column if they are
// `Transposed`.
template <bool Transposed>
HIPATTN_DEVICE void store_matrices(uint32_t address, const uint32_t (&words)[4]) {
#define HIPATTN_STMATRIX(layout)                                                                            \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" layout ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), \
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])                                   \
               : "memory")
  if constexpr (Transposed) {
    HIPATTN_STMATRIX(".trans");
  } else {
    HIPATTN_STMATRIX("");
  }
#undef HIPATTN_STMATRIX
}

// Copies whole aligned chunks from LDS to global memory while the thread goes on. Whoever wrote them must
// call fence_async_proxy before the last barrier.
HIPATTN_DEVICE void store_in_bulk(void* global, uint32_t address, int bytes) {
  asm volatile(
      "cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2; cp.async.bulk.commit_group;" ::"l"(global),
      "r"(address), "r"(bytes)
      : "memory");
}

// Waits until this thread's bulk stores have read their LDS.
HIPATTN_DEVICE void wait_for_bulk_stores() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

}  // namespace hipattn::kernels
