// AMD's builtins that stay within a lane.
#pragma once

#include "emulator/device/lane.h"

namespace hipattn::emulator {

// The transcendental unit takes and gives no subnormals, whatever the wavefront's mode.
inline float flush_subnormal(float value) {
  return __builtin_fabsf(value) < __FLT_MIN__ ? __builtin_copysignf(0, value) : value;
}

// Two of four codes, in gfx942's own format or else in everyone's.
inline Float2 widen_fp8_pair(unsigned codes, bool last) {
#ifdef __gfx942__
  constexpr bool kIsFnuz = true;
#else
  constexpr bool kIsFnuz = false;
#endif
  Float2 pair;
  for (int index = 0; index < 2; ++index) {
    const unsigned code = codes >> ((last ? 16 : 0) + 8 * index) & 255, exponent = code >> 3 & 15;
    const unsigned steps = exponent == 0 ? code & 7 : (8 + (code & 7)) << (exponent - 1);
    const float size = static_cast<float>(steps) * (kIsFnuz ? 0x1p-10F : 0x1p-9F);
    const bool is_nan = kIsFnuz ? code == 128 : (code & 127) == 127;
    pair[index] = is_nan ? __builtin_nanf("") : code >= 128 ? -size : size;
  }
  return pair;
}

namespace builtins {

#if defined(__gfx942__) || defined(__gfx1200__) || defined(__gfx1201__)
inline Float2 __builtin_amdgcn_cvt_pk_f32_fp8(int codes, bool last) {
  return widen_fp8_pair(static_cast<unsigned>(codes), last);
}

inline Half2 __builtin_amdgcn_cvt_pkrtz(float first, float second) {
  const auto toward_zero = [](float value) {
    const auto nearest = static_cast<_Float16>(value);
    const bool is_past = __builtin_fabsf(static_cast<float>(nearest)) > __builtin_fabsf(value);
    return __builtin_bit_cast(_Float16,
                              static_cast<uint16_t>(__builtin_bit_cast(uint16_t, nearest) - is_past));
  };
  return Half2{toward_zero(first), toward_zero(second)};
}
#endif

#ifdef __gfx950__
// Of these two, `scale` must be a power of two that keeps the results exact.
inline Half2 __builtin_amdgcn_cvt_scalef32_pk_f16_fp8(unsigned codes, float scale, bool last) {
  const Float2 pair = widen_fp8_pair(codes, last) * scale;
  return Half2{static_cast<_Float16>(pair[0]), static_cast<_Float16>(pair[1])};
}

inline unsigned __builtin_amdgcn_cvt_scalef32_pk_bf16_fp8(unsigned codes, float scale, bool last) {
  const auto bits = __builtin_bit_cast(Uint2, widen_fp8_pair(codes, last) * scale);
  return bits[0] >> 16 | (bits[1] & 0xffff0000);
}
#endif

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
