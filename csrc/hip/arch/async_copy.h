// Copies from global memory to LDS that pass through no register, where kCopiesDirectly. A thread waits for
// all of its copies, or closes them into groups and waits for the older groups.
#pragma once

#include "hip/arch/lanes.h"

namespace hipattn::kernels {

#if HIPATTN_NVIDIA

inline constexpr bool kCopiesDirectly = true;

// Copies 8 or 16 aligned bytes. If they are not `present`, it reads nothing and writes zeros.
template <int Bytes>
HIPATTN_DEVICE void copy_async(void* lds, const void* global, bool present) {
  const uint32_t to = lds_address(lds);
  const int bytes = present ? Bytes : 0;
  if constexpr (Bytes == 16) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(global), "r"(bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 8, %2;" ::"r"(to), "l"(global), "r"(bytes)
                 : "memory");
  }
}

// The same for 16 bytes. With copy_async in its place, nvcc orders attention's address arithmetic otherwise.
template <class Element>
HIPATTN_DEVICE void copy_chunk_async(Element* lds, const Element* global, bool present) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
               :
               : "r"(lds_address(lds)), "l"(global), "r"(present ? 16 : 0)
               : "memory");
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

template <int Bytes>
HIPATTN_DEVICE void copy_async(void* lds, const void* global, bool present) = delete;
template <class Element>
HIPATTN_DEVICE void copy_chunk_async(Element* lds, const Element* global, bool present) = delete;
HIPATTN_DEVICE void wait_for_copies() {}
HIPATTN_DEVICE void close_copy_group() {}
template <int Pending>
HIPATTN_DEVICE void wait_for_copy_groups() {}

#endif

}  // namespace hipattn::kernels
