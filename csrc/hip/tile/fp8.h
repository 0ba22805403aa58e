// Converts 8-bit floats on any target. Every value of both formats is a normal fp16 number, or zero.
//
//   e4m3fn     bias 7; 0x7f and 0xff are NaN; 0x80 is -0
//   e4m3fnuz   bias 8; 0x80 is NaN
#pragma once

#include "hip/arch/fp8_widening.h"
#include "hip/tile/elements.h"

namespace hipattn::kernels {

// Codes of either format.
template <int Length>
using Fp8Run = Run<DType::e4m3fn, Length>;

// The first or the last two of four codes, exactly, as a pair of `Type`.
template <DType Type, DType Format>
HIPATTN_DEVICE uint32_t widen_pair(uint32_t codes, bool last) {
  if constexpr (kWidensNatively<Format>) {
    return last ? widen_natively<Type, true>(codes) : widen_natively<Type, false>(codes);
  } else {
    const uint32_t spread = bytes_as_halves(codes, last);
    // Moved into an fp16's fields, a value is too small by the difference of the biases.
    const uint32_t moved = (spread & 0x80008000) | (spread >> 1 & 0x3f803f80);
    uint32_t halves;
    if constexpr (Format == DType::e4m3fn) {
      // NaN's code would be 480, which alone overflows when it is 140 times as large. Times 0, that is NaN.
      constexpr uint32_t k256 = 0x5c005c00, k256Times140 = 0x78607860;
      halves = multiply_add_halves(multiply_halves(moved, k256Times140), 0, multiply_halves(moved, k256));
    } else {
      constexpr uint32_t k128 = 0x58005800;
      const uint32_t is_number = (((spread ^ 0x80008000) >> 8) + 0x00ff00ff) >> 8;
      halves = multiply_halves(moved, k128) | (~is_number & 0x00010001) * 0x7e00;
    }
    return Type == DType::f16 ? halves : halves_to_bfloats(halves);
  }
}

// Four values as two pairs of fp16.
struct WidenedFp8 {
  uint32_t first, second;
};

// For sums of products, where order doesn't matter and one NaN is as good as another: the pairs are the even
// and the odd bytes, and a NaN in any byte shows in the place of byte 0.
HIPATTN_DEVICE WidenedFp8 widen_fp8(uint32_t bytes, DType format) {
  const bool is_fnuz = format == DType::e4m3fnuz;
  // Moved into an fp16's fields, a value is too small by the difference of the biases.
  const uint32_t rebias = is_fnuz ? 0x58005800 : 0x5c005c00;
  const auto high_bytes = [&](uint32_t word) HIPATTN_LAMBDA {
    return multiply_halves((word & 0x80008000) | (word >> 1 & 0x3f803f80), rebias);
  };
  // Each byte of `nan_carries` has its top bit set if the byte's magnitude is that of the format's NaN.
  const uint32_t nan_carries = ((bytes & 0x7f7f7f7f) ^ (is_fnuz ? 0x7f7f7f7f : 0)) + 0x01010101;
  const bool has_nan = (nan_carries & (is_fnuz ? bytes : ~0U) & 0x80808080) != 0;
  return {has_nan ? 0x7e00 : high_bytes(bytes << 8), high_bytes(bytes)};
}

HIPATTN_DEVICE float fp8_to_float(uint8_t bits, DType format) {
  return half_to_float(static_cast<uint16_t>(widen_fp8(bits, format).first));
}

// To nearest, with ties to even. What lies past the largest value, infinity too, becomes that.
HIPATTN_DEVICE uint8_t float_to_fp8(float value, DType format) {
  const bool is_fnuz = format == DType::e4m3fnuz;
  if (!(magnitude(value) >= 0)) return is_fnuz ? 0x80 : 0x7f;
  // With the other format's bias.
  const float size = is_fnuz ? 2 * min_of(magnitude(value), 240.0F) : min_of(magnitude(value), 448.0F);
  const auto bits = bit_cast<uint32_t>(size);
  // The last bit of a float near 2^14 is worth the least subnormal.
  const uint32_t code = size < 0x1p-6F ? bit_cast<uint32_t>(size + 0x1p14F) & 0xf
                                       : ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3);
  const uint32_t sign = is_fnuz && code == 0 ? 0 : bit_cast<uint32_t>(value) >> 31;
  return static_cast<uint8_t>(sign << 7 | code);
}

}  // namespace hipattn::kernels
