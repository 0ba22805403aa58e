// AMD's barriers, scheduling hints and lane permutes, each on the targets where clang has it.
#pragma once

#include "emulator/device/lane.h"

namespace hipattn::emulator::builtins {

inline void __builtin_amdgcn_s_barrier(HIPATTN_CALL_SITE) { runtime->sync_workgroup(site); }

// A GPU's lanes run in step, so there this only restrains the compiler. Here they have to meet.
inline void __builtin_amdgcn_wave_barrier(HIPATTN_CALL_SITE) { runtime->sync_wave(site); }

// Every access completes at once, and nothing is scheduled.
inline void __builtin_amdgcn_fence(int, const char*, ...) {}
inline void __builtin_amdgcn_sched_barrier(int) {}
inline void __builtin_amdgcn_s_setprio(short) {}

inline int __builtin_amdgcn_readfirstlane(int value, HIPATTN_CALL_SITE) {
  return runtime->exchange(site, value, 0);
}

inline int __builtin_amdgcn_readlane(int value, int lane, HIPATTN_CALL_SITE) {
  return runtime->exchange(site, value, static_cast<unsigned>(lane) % kLanes);
}

inline uint64_t __builtin_amdgcn_ballot_w64(bool vote, HIPATTN_CALL_SITE) {
  return runtime->ballot(site, vote);
}

inline int __builtin_amdgcn_ds_bpermute(int byte_address, int value, HIPATTN_CALL_SITE) {
  return runtime->exchange(site, value, static_cast<unsigned>(byte_address) / 4 % kLanes);
}

inline int __builtin_amdgcn_ds_swizzle(int value, unsigned pattern, HIPATTN_CALL_SITE) {
  if (pattern >= 0x8000) runtime->fail(site, "only ds_swizzle's bit-mask mode is emulated");
  const unsigned masked = ((lane() & pattern) | pattern >> 5) ^ pattern >> 10;
  return runtime->exchange(site, value, (lane() & 32) | (masked & 31));
}

// In the permlane builtins, `old` and the two flags matter only beside inactive lanes, and there are none.
#ifndef __GFX9__
inline uint32_t __builtin_amdgcn_ballot_w32(bool vote, HIPATTN_CALL_SITE) {
  return static_cast<uint32_t>(runtime->ballot(site, vote));
}

inline unsigned __builtin_amdgcn_permlanex16(unsigned /*old*/, unsigned value, unsigned low_picks,
                                             unsigned high_picks, bool, bool, HIPATTN_CALL_SITE) {
  const unsigned pick = (lane() & 8 ? high_picks : low_picks) >> lane() % 8 * 4 & 15;
  return runtime->exchange(site, value, (~lane() & 16) | pick);
}
#endif

#ifdef __gfx950__
// Swaps the rows of 16 lanes that are odd in `first` with those that are even in `second`.
inline Uint2 __builtin_amdgcn_permlane16_swap(unsigned first, unsigned second, bool, bool,
                                              HIPATTN_CALL_SITE) {
  const bool odd = (lane() & 16) != 0;
  const unsigned received = runtime->exchange(site, odd ? first : second, lane() ^ 16);
  return odd ? Uint2{received, second} : Uint2{first, received};
}
#endif

}  // namespace hipattn::emulator::builtins
