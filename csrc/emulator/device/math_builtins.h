// AMD's builtins that stay within a lane.
#pragma once

#include "emulator/device/lane.h"

namespace hipattn::emulator {

// The transcendental unit takes and gives no subnormals, whatever the wavefront's mode.
inline float flush_subnormal(float value) {
  return __builtin_fabsf(value) < __FLT_MIN__ ? __builtin_copysignf(0, value) : value;
}

namespace builtins {

inline float __builtin_amdgcn_exp2f(float value) {
  // Masked scores make this case common, and libm is slow to report an underflow.
  return value < -126 ? 0 : __builtin_exp2f(value);
}

inline float __builtin_amdgcn_logf(float value) { return __builtin_log2f(flush_subnormal(value)); }

inline float __builtin_amdgcn_rcpf(float value) { return flush_subnormal(1 / flush_subnormal(value)); }

inline float __builtin_amdgcn_fdot2(Half2 a, Half2 b, float addend, bool clamp) {
  const float sum = static_cast<float>(a[0]) * static_cast<float>(b[0]) +
                    static_cast<float>(a[1]) * static_cast<float>(b[1]) + addend;
  return clamp ? __builtin_fminf(__builtin_fmaxf(sum, 0), 1) : sum;
}

// Each byte of `picks` chooses a byte of high:low (0 to 7), the sign of one of their halves (8 to 11), zeros
// (12) or ones.
inline unsigned __builtin_amdgcn_perm(unsigned high, unsigned low, unsigned picks) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  unsigned result = 0;
  for (int shift = 0; shift < 32; shift += 8) {
    const unsigned pick = picks >> shift & 255;
    const bool ones = pick < 12 ? (bytes >> (pick % 4 * 16 + 15) & 1) != 0 : pick > 12;
    result |= (pick < 8 ? static_cast<unsigned>(bytes >> pick * 8 & 255) : ones * 255u) << shift;
  }
  return result;
}

}  // namespace builtins
}  // namespace hipattn::emulator
