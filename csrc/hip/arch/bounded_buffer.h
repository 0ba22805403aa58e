// CDNA's loads through a buffer descriptor: to registers, and on gfx950 straight to LDS.
#pragma once

#include "hip/arch/load_or_zeros.h"
#include "hip/arch/schedule.h"

namespace hipattn::kernels {

inline constexpr bool kLoadsToLds = kFamily == Family::cdna4;

// What one load to LDS writes: 16 bytes for each lane, in the lanes' order.
inline constexpr int kLdsLoadBytes = 16 * kWaveSize;

// The same in a whole wavefront. A load at an offset of `bytes` or more, such as kAbsent, touches nothing and
// gives zeros. No load may straddle the end.
struct BoundedBuffer {
  const void* base;
  uint32_t bytes;

  // Of 4, 8 or 16 aligned bytes.
  template <class Words>
  HIPATTN_DEVICE Words load(uint32_t offset) const {
#if defined(HIPATTN_RAW_BUFFER)
    const auto buffer =
        __builtin_amdgcn_make_buffer_rsrc(const_cast<void*>(base), 0, bytes, HIPATTN_RAW_BUFFER);
    const auto at = static_cast<int>(offset);
    if constexpr (sizeof(Words) == 4) {
      return bit_cast<Words>(__builtin_amdgcn_raw_buffer_load_b32(buffer, at, 0, 0));
    } else if constexpr (sizeof(Words) == 8) {
      return bit_cast<Words>(__builtin_amdgcn_raw_buffer_load_b64(buffer, at, 0, 0));
    } else {
      return bit_cast<Words>(__builtin_amdgcn_raw_buffer_load_b128(buffer, at, 0, 0));
    }
#else
    return offset < bytes ? *add_bytes(static_cast<const Words*>(base), offset) : Words{};
#endif
  }

  // Where kLoadsToLds. The whole wavefront calls it with one place, `skipped` bytes past `lds`, which nobody
  // may use from the last barrier until the barrier after await_lds_loads.
  HIPATTN_DEVICE void load_to_lds([[maybe_unused]] uint32_t offset, [[maybe_unused]] void* lds,
                                  [[maybe_unused]] int skipped = 0) const {
#if HIPATTN_MFMA == 4 && defined(__HIPCC__)
    // After the builtin, the compiler would wait for the load at the next read of any LDS. But it sees no
    // hazard in assembly. The two moves give M0 its wait state, and spare the five that the descriptor would
    // need if a vector instruction had just written it.
    constexpr uint64_t kAddressBits = (uint64_t{1} << 48) - 1;
    const uint64_t address = uniform(reinterpret_cast<uint64_t>(base)) & kAddressBits;
    const uint64_t size_and_format = uint64_t{HIPATTN_RAW_BUFFER} << 32 | uniform(bytes);
    const auto place = uniform(static_cast<uint32_t>(reinterpret_cast<uintptr_t>(lds)) + skipped);  // in LDS
    asm volatile(
        "s_mov_b64 s[88:89], %1\n\t"
        "s_mov_b64 s[90:91], %2\n\t"
        "buffer_load_dwordx4 %0, s[88:91], 0 offen lds" ::"v"(offset),
        "s"(address), "s"(size_and_format), "{m0}"(place)
        : "s88", "s89", "s90", "s91", "memory");
#elif HIPATTN_MFMA == 4
    const auto buffer =
        __builtin_amdgcn_make_buffer_rsrc(const_cast<void*>(base), 0, bytes, HIPATTN_RAW_BUFFER);
    __builtin_amdgcn_raw_ptr_buffer_load_lds(buffer, static_cast<char*>(lds) + skipped, 16, offset, 0, 0, 0);
#endif
  }
};

// Waits until no more than the wavefront's latest `Pending` loads to LDS are in flight. Other wavefronts may
// read what has landed after a barrier. A wavefront must wait for all of them before it ends.
template <int Pending = 0>
HIPATTN_DEVICE void await_lds_loads() {
  static_assert(Pending < 64);
#if HIPATTN_MFMA == 4 && defined(__HIPCC__)
  asm volatile("s_waitcnt vmcnt(%0)" ::"n"(Pending) : "memory");
#elif HIPATTN_MFMA == 4
  constexpr int kOtherCounters = 0x0f70;
  __builtin_amdgcn_s_waitcnt(kOtherCounters | Pending % 16 | Pending / 16 << 14);
#endif
}

}  // namespace hipattn::kernels
