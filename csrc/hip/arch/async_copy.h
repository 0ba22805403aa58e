// Copies from global memory to LDS that pass through no register, where kCopiesDirectly. A thread waits for
// all of its copies, or closes them into groups and waits for the older groups.
#pragma once

#include "hip/arch/lanes.h"

namespace hipattn::kernels {

struct NoCacheHint {
  HIPATTN_DEVICE explicit NoCacheHint(bool /*is_read_once*/ = false) {}
};

#if HIPATTN_NVIDIA

inline constexpr bool kCopiesDirectly = true;

// Has L2 evict first what is read only once, so that it keeps other tensors. The same in a whole wavefront.
struct CacheHint {
  static constexpr bool kSkipsL1 = true;

  HIPATTN_DEVICE explicit CacheHint(bool is_read_once) {
    uint64_t first, in_turn;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(in_turn));
    policy = is_read_once ? first : in_turn;
  }

  uint64_t policy;
};

// Also goes through L1, which spares rows that split 32-byte sectors from fetching each of those twice.
struct ThroughL1 : CacheHint {
  static constexpr bool kSkipsL1 = false;

  using CacheHint::CacheHint;
};

// Copies 4, 8 or 16 aligned bytes. If they are not `present`, it reads nothing and writes zeros.
template <int Bytes>
HIPATTN_DEVICE void copy_async(void* lds, const void* global, bool present, NoCacheHint = NoCacheHint()) {
  const uint32_t to = lds_address(lds);
  const int bytes = present ? Bytes : 0;
  if constexpr (Bytes == 16) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(global), "r"(bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %2, %3;" ::"r"(to), "l"(global), "n"(Bytes),
                 "r"(bytes)
                 : "memory");
  }
}

// Copies the first `bytes` of 16 aligned ones, and writes zeros for the rest.
HIPATTN_DEVICE void copy_first_bytes_async(void* lds, const void* global, int bytes) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(lds_address(lds)), "l"(global),
               "r"(bytes)
               : "memory");
}

template <int Bytes, class Hint>
HIPATTN_DEVICE void copy_async(void* lds, const void* global, bool present, Hint hint) {
  // ptxas before 13.4 encodes an illegal instruction if it folds a uniform register into a hinted copy's LDS
  // address. It can't see through this minimum.
  uint32_t to;
  asm("min.u32 %0, %1, 0x7ffffff0;" : "=r"(to) : "r"(lds_address(lds)));
  const int bytes = present ? Bytes : 0;
  if constexpr (Bytes == 16 && Hint::kSkipsL1) {
    asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;" ::"r"(to),
                 "l"(global), "r"(bytes), "l"(hint.policy)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global.L2::cache_hint.L2::128B [%0], [%1], %2, %3, %4;" ::"r"(to),
                 "l"(global), "n"(Bytes), "r"(bytes), "l"(hint.policy)
                 : "memory");
  }
}

HIPATTN_DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

HIPATTN_DEVICE void close_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until no more than the latest `Pending` groups are in flight.
template <int Pending>
HIPATTN_DEVICE void wait_for_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

#else

// Tiles pass through registers, so that the compiler places the waits for them.
inline constexpr bool kCopiesDirectly = false;

template <int Bytes, class Hint = NoCacheHint>
HIPATTN_DEVICE void copy_async(void* lds, const void* global, bool present, Hint hint = Hint()) = delete;
template <class Lds>
HIPATTN_DEVICE void copy_first_bytes_async(Lds* lds, const void* global, int bytes) = delete;
HIPATTN_DEVICE void wait_for_copies() {}
HIPATTN_DEVICE void close_copy_group() {}
template <int Pending>
HIPATTN_DEVICE void wait_for_copy_groups() {}

#endif

}  // namespace hipattn::kernels
