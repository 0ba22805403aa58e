// AMD's barriers, scheduling hints and lane permutes, each on the targets where clang has it.
#pragma once

#include "emulator/device/lane.h"

inline void __builtin_amdgcn_s_barrier(HIPATTN_CALL_SITE) {
  hipattn::emulator::runtime->sync_workgroup(site);
}

// A GPU's lanes run in step, so there this only restrains the compiler. Here they have to meet.
inline void __builtin_amdgcn_wave_barrier(HIPATTN_CALL_SITE) { hipattn::emulator::runtime->sync_wave(site); }

// Every access completes at once, and nothing is scheduled.
inline void __builtin_amdgcn_fence(int, const char*, ...) {}
inline void __builtin_amdgcn_sched_barrier(int) {}
inline void __builtin_amdgcn_sched_group_barrier(int, int, int) {}
inline void __builtin_amdgcn_s_setprio(short) {}

inline int __builtin_amdgcn_readfirstlane(int value, HIPATTN_CALL_SITE) {
  return hipattn::emulator::runtime->exchange(site, value, 0);
}

inline uint64_t __builtin_amdgcn_ballot_w64(bool vote, HIPATTN_CALL_SITE) {
  return hipattn::emulator::runtime->ballot(site, vote);
}

inline int __builtin_amdgcn_ds_bpermute(int byte_address, int value, HIPATTN_CALL_SITE) {
  using namespace hipattn::emulator;
  return runtime->exchange(site, value, static_cast<unsigned>(byte_address) / 4 % kLanes);
}

namespace hipattn::emulator {

// The lane that `self` reads when each lane of a quad picks one with two bits of `picks`.
inline unsigned quad_source(unsigned self, unsigned picks) {
  return (self & ~3u) | (picks >> self % 4 * 2 & 3);
}

// The lane that `self` reads under a DPP control, or kLanes if a shift leaves its row of 16.
inline unsigned dpp_source(unsigned self, unsigned control, Site site) {
  const unsigned row = self & ~15u, column = self & 15, count = control & 15, kind = control - count;
  if (control < 0x100) return quad_source(self, control);
  if (kind == 0x100 && count != 0) return column + count < 16 ? self + count : kLanes;  // row_shl
  if (kind == 0x110 && count != 0) return column >= count ? self - count : kLanes;      // row_shr
  if (kind == 0x120 && count != 0) return row | ((column - count) & 15);                // row_ror
  if (control == 0x140) return self ^ 15;                                               // row_mirror
  if (control == 0x141) return self ^ 7;                                                // row_half_mirror
#ifndef __GFX9__
  if (kind == 0x150) return row | count;   // row_share
  if (kind == 0x160) return self ^ count;  // row_xmask
#endif
  runtime->fail(site, "this DPP control is not emulated for the target");
  return kLanes;
}

template <class Old, class Word>
Word update_dpp(Old old, Word value, unsigned control, unsigned row_mask, unsigned bank_mask,
                bool zero_out_of_row, HIPATTN_CALL_SITE) {
  static_assert(sizeof(Old) == 4 && sizeof(Word) == 4, "DPP is emulated for 32-bit values");
  const unsigned source = dpp_source(lane(), control, site);
  const uint32_t received = runtime->exchange(site, __builtin_bit_cast(uint32_t, value), source % kLanes);
  const bool enabled = (row_mask >> lane() / 16 & bank_mask >> lane() / 4 % 4 & 1) != 0;
  if (enabled && source != kLanes) return __builtin_bit_cast(Word, received);
  return enabled && zero_out_of_row ? Word{} : __builtin_bit_cast(Word, old);
}

// A lane that is not written holds anything on a GPU, and all ones (a NaN) here.
template <class Word>
Word mov_dpp(Word value, unsigned control, unsigned row_mask, unsigned bank_mask, bool zero_out_of_row,
             HIPATTN_CALL_SITE) {
  return update_dpp(~0u, value, control, row_mask, bank_mask, zero_out_of_row, site);
}

// Swaps the groups of `width` lanes that are odd in `first` with those that are even in `second`.
inline Uint2 swap_groups(unsigned width, unsigned first, unsigned second, Site site) {
  const bool odd = (lane() & width) != 0;
  const unsigned received = runtime->exchange(site, odd ? first : second, lane() ^ width);
  return odd ? Uint2{received, second} : Uint2{first, received};
}

}  // namespace hipattn::emulator

inline int __builtin_amdgcn_ds_swizzle(int value, unsigned pattern, HIPATTN_CALL_SITE) {
  using namespace hipattn::emulator;
  if (pattern >= 0xc000) runtime->fail(site, "ds_swizzle's rotate and FFT modes are not emulated");
  const unsigned masked = ((lane() & pattern) | pattern >> 5) ^ pattern >> 10;
  return runtime->exchange(site, value,
                           pattern >= 0x8000 ? quad_source(lane(), pattern) : (lane() & 32) | (masked & 31));
}

// g++ does not mangle a name that starts with __builtin_, so a template needs another.
#define __builtin_amdgcn_update_dpp ::hipattn::emulator::update_dpp
#define __builtin_amdgcn_mov_dpp ::hipattn::emulator::mov_dpp

// In the permlane builtins, `old` and the two flags matter only beside inactive lanes, and there are none.
#ifndef __GFX9__
inline uint32_t __builtin_amdgcn_ballot_w32(bool vote, HIPATTN_CALL_SITE) {
  return static_cast<uint32_t>(hipattn::emulator::runtime->ballot(site, vote));
}

inline unsigned __builtin_amdgcn_permlanex16(unsigned /*old*/, unsigned value, unsigned low_picks,
                                             unsigned high_picks, bool, bool, HIPATTN_CALL_SITE) {
  using namespace hipattn::emulator;
  const unsigned pick = (lane() & 8 ? high_picks : low_picks) >> lane() % 8 * 4 & 15;
  return runtime->exchange(site, value, (~lane() & 16) | pick);
}
#endif

#ifdef __gfx950__
inline hipattn::emulator::Uint2 __builtin_amdgcn_permlane16_swap(unsigned first, unsigned second, bool, bool,
                                                                 HIPATTN_CALL_SITE) {
  return hipattn::emulator::swap_groups(16, first, second, site);
}

inline hipattn::emulator::Uint2 __builtin_amdgcn_permlane32_swap(unsigned first, unsigned second, bool, bool,
                                                                 HIPATTN_CALL_SITE) {
  return hipattn::emulator::swap_groups(32, first, second, site);
}
#endif
