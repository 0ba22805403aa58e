// The names that lanes.h lists, for NVIDIA. Include lanes.h, not this file.
#pragma once

#include "hip/arch/target.h"

namespace hipattn::kernels {

inline constexpr unsigned kAllLanes = 0xffffffff;

HIPATTN_DEVICE int wave_index() {
  return __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x / kWaveSize), 0);
}
HIPATTN_DEVICE void wave_sync() { __syncwarp(); }

template <int Mask>
HIPATTN_DEVICE uint32_t exchange(uint32_t value) {
  return __shfl_xor_sync(kAllLanes, value, Mask);
}

HIPATTN_DEVICE uint32_t shuffle(uint32_t value, int lane) { return __shfl_sync(kAllLanes, value, lane); }
HIPATTN_DEVICE uint32_t broadcast(uint32_t value, unsigned lane) {
  return shuffle(value, static_cast<int>(lane));
}

HIPATTN_DEVICE uint64_t lanes_where(bool condition) { return __ballot_sync(kAllLanes, condition); }
HIPATTN_DEVICE bool any_lane(bool condition) { return __any_sync(kAllLanes, condition) != 0; }

HIPATTN_DEVICE int lowest_set_bit(uint32_t bits) { return __ffs(static_cast<int>(bits)) - 1; }
HIPATTN_DEVICE unsigned lowest_lane(uint64_t lanes) { return lowest_set_bit(static_cast<uint32_t>(lanes)); }
HIPATTN_DEVICE int highest_set_bit(uint32_t bits) { return 31 - __clz(static_cast<int>(bits)); }
HIPATTN_DEVICE unsigned count_set_bits(uint32_t bits) { return __popc(bits); }
HIPATTN_DEVICE int count_atomically(int* counter, int count = 1) { return atomicAdd(counter, count); }

HIPATTN_DEVICE float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}
HIPATTN_DEVICE float precise_log2(float x) { return log2f(x); }
HIPATTN_DEVICE float fast_reciprocal(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

HIPATTN_DEVICE float fused_multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
HIPATTN_DEVICE float magnitude(float x) { return fabsf(x); }
HIPATTN_DEVICE float larger(float a, float b) { return fmaxf(a, b); }

HIPATTN_DEVICE uint32_t low_halves(uint32_t first, uint32_t second) {
  return __byte_perm(first, second, 0x5410);
}
HIPATTN_DEVICE uint32_t high_halves(uint32_t first, uint32_t second) {
  return __byte_perm(first, second, 0x7632);
}

HIPATTN_DEVICE uint32_t bytes_as_halves(uint32_t bytes, bool last) {
  return __byte_perm(bytes, 0, last ? 0x3424 : 0x1404);
}

HIPATTN_DEVICE float half_to_float(uint16_t bits) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(bits));
  return result;
}

HIPATTN_DEVICE uint32_t pack_halves(float first, float second) {
  uint32_t word;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
  return word;
}

HIPATTN_DEVICE uint32_t multiply_halves(uint32_t a, uint32_t b) {
  uint32_t word;
  asm("mul.f16x2 %0, %1, %2;" : "=r"(word) : "r"(a), "r"(b));
  return word;
}

HIPATTN_DEVICE uint32_t multiply_add_halves(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t word;
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(word) : "r"(a), "r"(b), "r"(c));
  return word;
}

HIPATTN_DEVICE uint32_t pack_bfloats(float first, float second) {
  uint32_t word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
  return word;
}

HIPATTN_DEVICE uint32_t pack_bfloats_quickly(float first, float second) {
  return pack_bfloats(first, second);
}
HIPATTN_DEVICE float with_packable_nan(float value) { return value; }

HIPATTN_DEVICE int recomputed(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

// Left to itself, the compiler regroups the sum into several 64-bit additions in every lane.
template <class Element>
HIPATTN_DEVICE const Element* add_bytes(const Element* uniform, uint32_t offset) {
  asm("" : "+l"(uniform));
  return reinterpret_cast<const Element*>(reinterpret_cast<const char*>(uniform) + offset);
}

HIPATTN_DEVICE uint32_t lds_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

}  // namespace hipattn::kernels
