// The target's own instructions that widen fp8.
#pragma once

#include "hip/arch/lanes.h"

namespace hipattn::kernels {

#if HIPATTN_MFMA == 3
template <DType Format>
inline constexpr bool kWidensNatively = Format == DType::e4m3fnuz;
#elif HIPATTN_MFMA == 4 || HIPATTN_WMMA == 4 || __CUDA_ARCH__ >= 890
template <DType Format>
inline constexpr bool kWidensNatively = Format == DType::e4m3fn;
#else
template <DType Format>
inline constexpr bool kWidensNatively = false;
#endif

// For values that bfloat16 holds exactly.
HIPATTN_DEVICE uint32_t halves_to_bfloats(uint32_t halves) {
  return high_halves(bit_cast<uint32_t>(half_to_float(static_cast<uint16_t>(halves))),
                     bit_cast<uint32_t>(half_to_float(static_cast<uint16_t>(halves >> 16))));
}

// Where kWidensNatively: the first or the last two of four codes, as a pair of `Type`.
template <DType Type, bool Last>
HIPATTN_DEVICE uint32_t widen_natively(uint32_t codes);

#if HIPATTN_MFMA == 4
template <DType Type, bool Last>
HIPATTN_DEVICE uint32_t widen_natively(uint32_t codes) {
  if constexpr (Type == DType::f16) {
    return bit_cast<uint32_t>(__builtin_amdgcn_cvt_scalef32_pk_f16_fp8(codes, 1, Last));
  } else {
    return bit_cast<uint32_t>(__builtin_amdgcn_cvt_scalef32_pk_bf16_fp8(codes, 1, Last));
  }
}
#elif HIPATTN_MFMA == 3 || HIPATTN_WMMA == 4
template <DType Type, bool Last>
HIPATTN_DEVICE uint32_t widen_natively(uint32_t codes) {
  // For the first pair, gfx12 takes an encoding that reaches only the lower 128 VGPRs, and so spills.
  constexpr bool kShifts = kFamily == Family::rdna4 && !Last;
  const auto pair =
      __builtin_amdgcn_cvt_pk_f32_fp8(static_cast<int>(kShifts ? codes << 16 : codes), Last || kShifts);
  const float first = pair[0], second = pair[1];
  if constexpr (Type == DType::f16) return bit_cast<uint32_t>(__builtin_amdgcn_cvt_pkrtz(first, second));
  return high_halves(bit_cast<uint32_t>(first), bit_cast<uint32_t>(second));
}
#elif __CUDA_ARCH__ >= 890
template <DType Type, bool Last>
HIPATTN_DEVICE uint32_t widen_natively(uint32_t codes) {
  uint32_t halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(static_cast<uint16_t>(Last ? codes >> 16 : codes)));
  return Type == DType::f16 ? halves : halves_to_bfloats(halves);
}
#endif

}  // namespace hipattn::kernels
