// The names that lanes.h lists, for AMD. Include lanes.h, not this file.
#pragma once

#include "hip/arch/target.h"

namespace hipattn::kernels {

template <class Element, int Count>
struct VectorOf {
  using Type __attribute__((vector_size(sizeof(Element) * Count))) = Element;
};
template <class Element, int Count>
using Vector = typename VectorOf<Element, Count>::Type;

// Read from one lane, so that the compiler keeps it and what follows from it in SGPRs.
// The whole wavefront must call it.
HIPATTN_DEVICE int wave_index() {
  return static_cast<int>(__builtin_amdgcn_readfirstlane(static_cast<int>(threadIdx.x / kWaveSize)));
}

// Orders one wavefront's LDS accesses.
HIPATTN_DEVICE void wave_sync() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

// The value of the lane whose index differs by `Mask`, a power of two.
template <int Mask>
HIPATTN_DEVICE uint32_t exchange(uint32_t value) {
  const int word = static_cast<int>(value);
#if defined(HIPATTN_WMMA)
  if constexpr (Mask == 16)
    return __builtin_amdgcn_permlanex16(value, value, 0x76543210, 0xfedcba98, false, false);
#endif
  if constexpr (Mask < 32) {
    return static_cast<uint32_t>(__builtin_amdgcn_ds_swizzle(word, Mask << 10 | 0x1f));
  } else {
    return static_cast<uint32_t>(__builtin_amdgcn_ds_bpermute((lane_index() ^ Mask) * 4, word));
  }
}

// The value of `lane`, which may differ between lanes.
HIPATTN_DEVICE uint32_t shuffle(uint32_t value, int lane) {
  return static_cast<uint32_t>(__builtin_amdgcn_ds_bpermute(lane * 4, static_cast<int>(value)));
}
// The same into an SGPR, where it doesn't.
HIPATTN_DEVICE uint32_t broadcast(uint32_t value, unsigned lane) {
  return static_cast<uint32_t>(__builtin_amdgcn_readlane(static_cast<int>(value), static_cast<int>(lane)));
}

// A bit for each lane.
HIPATTN_DEVICE uint64_t lanes_where(bool condition) {
#if defined(__GFX7__) || defined(__GFX8__) || defined(__GFX9__)
  return __builtin_amdgcn_ballot_w64(condition);
#else
  return __builtin_amdgcn_ballot_w32(condition);
#endif
}
HIPATTN_DEVICE bool any_lane(bool condition) { return lanes_where(condition) != 0; }

// `bits` must not be 0.
HIPATTN_DEVICE int lowest_set_bit(uint32_t bits) { return __builtin_ctz(bits); }
HIPATTN_DEVICE unsigned lowest_lane(uint64_t lanes) { return __builtin_ctzll(lanes); }
HIPATTN_DEVICE int highest_set_bit(uint32_t bits) { return 31 - __builtin_clz(bits); }

HIPATTN_DEVICE unsigned count_set_bits(uint32_t bits) { return __builtin_popcount(bits); }

// Adds to a counter in LDS or global memory, and returns what it held.
HIPATTN_DEVICE int count_atomically(int* counter, int count = 1) {
  return __atomic_fetch_add(counter, count, __ATOMIC_RELAXED);
}

// One instruction. Results under 2^-126 become 0.
HIPATTN_DEVICE float fast_exp2(float x) { return __builtin_amdgcn_exp2f(x); }
// For x of 2^-126 or more.
HIPATTN_DEVICE float precise_log2(float x) { return __builtin_amdgcn_logf(x); }
HIPATTN_DEVICE float fast_reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }

HIPATTN_DEVICE float fused_multiply_add(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
HIPATTN_DEVICE float magnitude(float x) { return __builtin_fabsf(x); }
// Ignores a NaN on either side.
HIPATTN_DEVICE float larger(float a, float b) { return __builtin_fmaxf(a, b); }

HIPATTN_DEVICE uint32_t low_halves(uint32_t first, uint32_t second) {
  return __builtin_amdgcn_perm(second, first, 0x05040100);
}
HIPATTN_DEVICE uint32_t high_halves(uint32_t first, uint32_t second) {
  return __builtin_amdgcn_perm(second, first, 0x07060302);
}

// The first or the last two bytes, each in the high byte of a half.
HIPATTN_DEVICE uint32_t bytes_as_halves(uint32_t bytes, bool last) {
  return __builtin_amdgcn_perm(0, bytes, last ? 0x030c020c : 0x010c000c);
}

HIPATTN_DEVICE float half_to_float(uint16_t bits) { return static_cast<float>(bit_cast<_Float16>(bits)); }

HIPATTN_DEVICE uint32_t pack_halves(float first, float second) {
  return bit_cast<uint32_t>(Vector<_Float16, 2>{static_cast<_Float16>(first), static_cast<_Float16>(second)});
}

// RDNA2 has no matrix units, but multiplies and adds two pairs of halves in one instruction.
#if defined(__gfx1030__) || defined(__gfx1031__) || defined(__gfx1032__) || defined(__gfx1033__) || \
    defined(__gfx1034__) || defined(__gfx1035__) || defined(__gfx1036__)
#define HIPATTN_HALF_DOT 1
HIPATTN_DEVICE float add_half_dot(float sum, uint32_t a, uint32_t b) {
  return __builtin_amdgcn_fdot2(bit_cast<Vector<_Float16, 2>>(a), bit_cast<Vector<_Float16, 2>>(b), sum,
                                false);
}
#endif

HIPATTN_DEVICE uint32_t multiply_halves(uint32_t a, uint32_t b) {
  return bit_cast<uint32_t>(bit_cast<Vector<_Float16, 2>>(a) * bit_cast<Vector<_Float16, 2>>(b));
}

HIPATTN_DEVICE uint32_t multiply_add_halves(uint32_t a, uint32_t b, uint32_t c) {
  using Halves = Vector<_Float16, 2>;
  return bit_cast<uint32_t>(bit_cast<Halves>(a) * bit_cast<Halves>(b) + bit_cast<Halves>(c));
}

#if HIPATTN_MFMA == 4 && defined(__HIPCC__)
HIPATTN_DEVICE uint32_t pack_bfloats(float first, float second) {
  return bit_cast<uint32_t>(__builtin_convertvector(Vector<float, 2>{first, second}, Vector<__bf16, 2>));
}
#else
HIPATTN_DEVICE uint32_t pack_bfloats(float first, float second) {
  const auto to_nearest_even = [](float value) HIPATTN_LAMBDA {
    const auto bits = bit_cast<uint32_t>(value);
    return __builtin_isnan(value) ? 0x7fc00000U : bits + 0x7fffU + (bits >> 16 & 1U);
  };
  return high_halves(to_nearest_even(first), to_nearest_even(second));
}
#endif

// For a product's operands. Where the target can't convert, ties go away from zero: 3 instructions, not 11.
// A NaN whose fraction is nearly all ones carries into a zero. Arithmetic makes no such NaN, but passes one
// on.
HIPATTN_DEVICE uint32_t pack_bfloats_quickly(float first, float second) {
  if constexpr (kFamily == Family::cdna4) return pack_bfloats(first, second);
  return high_halves(bit_cast<uint32_t>(first) + 0x8000U, bit_cast<uint32_t>(second) + 0x8000U);
}

// Replaces any NaN with one that pack_bfloats_quickly keeps.
HIPATTN_DEVICE float with_packable_nan(float value) {
  return __builtin_isnan(value) ? bit_cast<float>(0x7fc00000U) : value;
}

// Hides where `value` came from. What rare code computes from it is then not hoisted into registers that the
// main loop needs.
HIPATTN_DEVICE int recomputed(int value) {
#if defined(__HIPCC__)
  asm volatile("" : "+v"(value));
#endif
  return value;
}

template <class Element>
HIPATTN_DEVICE const Element* add_bytes(const Element* uniform, uint32_t offset) {
  return reinterpret_cast<const Element*>(reinterpret_cast<const char*>(uniform) + offset);
}

}  // namespace hipattn::kernels
