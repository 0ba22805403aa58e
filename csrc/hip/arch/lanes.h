// What a lane can do besides multiplying tiles. Each vendor's header gives the same names:
//
//   wave_index, wave_sync, exchange<Mask>, any_lane   lanes and wavefronts
//   shuffle, broadcast                                another lane's word
//   lanes_where, lowest_lane, lowest_set_bit, ...     sets of lanes
//   count_atomically                                  counters in LDS or global memory
//   fast_exp2, precise_log2, fast_reciprocal, ...     math
//   half_to_float, pack_halves, pack_bfloats, ...     conversions, all to nearest
//   low_halves, high_halves, bytes_as_halves          shuffles within a lane
//   recomputed, add_bytes                             hints that keep address arithmetic cheap
//
// amd_lanes.h has the comments on them.
#pragma once

#include "hip/arch/target.h"

namespace hipattn::kernels {

template <class To, class From>
HIPATTN_DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
#if HIPATTN_NVIDIA
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
#else
  return __builtin_bit_cast(To, from);
#endif
}

HIPATTN_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
HIPATTN_DEVICE int lane_index() { return static_cast<int>(threadIdx.x % kWaveSize); }
HIPATTN_DEVICE void workgroup_sync() { __syncthreads(); }

// Lets the emulator count bank conflicts. The whole wavefront must call it, with the 8 or 16 bytes that each
// lane reads.
HIPATTN_DEVICE void note_operand_read([[maybe_unused]] const void* lds, [[maybe_unused]] int bytes = 16) {
#if defined(HIPATTN_ON_OPERAND_READ)
  HIPATTN_ON_OPERAND_READ(lds, bytes);
#endif
}

}  // namespace hipattn::kernels

#if HIPATTN_NVIDIA
#include "hip/arch/nvidia_lanes.h"
#else
#include "hip/arch/amd_lanes.h"
#endif

namespace hipattn::kernels {

// Whether `add_half_dot(sum, pair, pair)` exists.
#if defined(HIPATTN_HALF_DOT)
inline constexpr bool kHasHalfDot = true;
#else
inline constexpr bool kHasHalfDot = false;
#endif

}  // namespace hipattn::kernels
