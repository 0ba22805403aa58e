// CDNA's 16-bit matrix instructions one at a time, for pipelines that place other work between them. As in
// amd_atom.h, the right operand is the instruction's A. Other targets get the declarations alone.
#pragma once

#include "hip/tile/elements.h"

namespace hipattn::kernels {

// The instructions that sum over a chunk of each lane.
inline constexpr int kMfmaSteps = kFamily == Family::cdna4 ? 1 : 2;

// The sums of one instruction. Kept whole round a loop, they stay in their registers.
#if HIPATTN_NVIDIA
template <int Count>
using MfmaSums = float[Count];
#else
template <int Count>
using MfmaSums = Vector<float, Count>;
#endif

// Adds a 16 x 16 block to the sums. Before gfx950 it takes one half of each chunk.
template <DType Type>
HIPATTN_DEVICE void mfma_16x16(MfmaSums<4>& sums, const Chunk<Type>& left, int left_half,
                               const Chunk<Type>& right, int right_half);

// gfx950's. Adds a 32 x 32 block, 16 deep, to 16 sums. It holds the vector ALU up no longer than a 16 x 16
// one, which does half the work. Lane l has row l % 32, and sum e is the right operand's 8 (e / 4) + 4 (l /
// 32) + e % 4.
template <DType Type>
HIPATTN_DEVICE void mfma_32x32(MfmaSums<16>& sums, const Chunk<Type>& left, const Chunk<Type>& right);

// gfx950's. Swaps lanes 16-31 and 48-63 of `first` with lanes 0-15 and 32-47 of `second`. That turns two
// blocks of 16 rows into two halves of a block of 32, and back.
template <class Word>
HIPATTN_DEVICE void swap_row_blocks(Word& first, Word& second);

// For sums just before or after vector instructions use them, in a kernel of over 256 VGPRs. Before clang
// 22, its matrix instructions sum in the accumulation VGPRs, and a loop would else copy them to and fro in
// every round.
template <class Sums>
HIPATTN_DEVICE void to_accumulator_registers([[maybe_unused]] Sums& sums) {
#if defined(HIPATTN_MFMA) && defined(__HIPCC__) && __clang_major__ < 22
  asm volatile("" : "+a"(sums));
#endif
}

#if defined(HIPATTN_MFMA)

template <DType Type>
HIPATTN_DEVICE void mfma_16x16(MfmaSums<4>& sums, const Chunk<Type>& left, [[maybe_unused]] int left_half,
                               const Chunk<Type>& right, [[maybe_unused]] int right_half) {
#if HIPATTN_MFMA == 4
  if constexpr (Type == DType::f16) {
    using Input = Vector<_Float16, 8>;
    sums =
        __builtin_amdgcn_mfma_f32_16x16x32_f16(bit_cast<Input>(right), bit_cast<Input>(left), sums, 0, 0, 0);
  } else {
    using Input = Vector<__bf16, 8>;
    sums =
        __builtin_amdgcn_mfma_f32_16x16x32_bf16(bit_cast<Input>(right), bit_cast<Input>(left), sums, 0, 0, 0);
  }
#else
  const Vector<uint32_t, 2> a = {right.word[2 * right_half], right.word[2 * right_half + 1]};
  const Vector<uint32_t, 2> b = {left.word[2 * left_half], left.word[2 * left_half + 1]};
  if constexpr (Type == DType::f16) {
    using Input = Vector<_Float16, 4>;
    sums = __builtin_amdgcn_mfma_f32_16x16x16f16(bit_cast<Input>(a), bit_cast<Input>(b), sums, 0, 0, 0);
  } else {
    using Input = Vector<short, 4>;
    sums = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(bit_cast<Input>(a), bit_cast<Input>(b), sums, 0, 0, 0);
  }
#endif
}

#endif
#if HIPATTN_MFMA == 4

template <DType Type>
HIPATTN_DEVICE void mfma_32x32(MfmaSums<16>& sums, const Chunk<Type>& left, const Chunk<Type>& right) {
  if constexpr (Type == DType::f16) {
    using Input = Vector<_Float16, 8>;
    sums =
        __builtin_amdgcn_mfma_f32_32x32x16_f16(bit_cast<Input>(right), bit_cast<Input>(left), sums, 0, 0, 0);
  } else {
    using Input = Vector<__bf16, 8>;
    sums =
        __builtin_amdgcn_mfma_f32_32x32x16_bf16(bit_cast<Input>(right), bit_cast<Input>(left), sums, 0, 0, 0);
  }
}

template <class Word>
HIPATTN_DEVICE void swap_row_blocks(Word& first, Word& second) {
  const auto swapped =
      __builtin_amdgcn_permlane16_swap(bit_cast<uint32_t>(first), bit_cast<uint32_t>(second), false, false);
  first = bit_cast<Word>(uint32_t{swapped[0]});
  second = bit_cast<Word>(uint32_t{swapped[1]});
}

#endif

// The same on 4 slots of an Accumulator.
template <DType Type>
HIPATTN_DEVICE void mfma_16x16(float* slots, const Chunk<Type>& left, int left_half, const Chunk<Type>& right,
                               int right_half) {
  MfmaSums<4> sums = {slots[0], slots[1], slots[2], slots[3]};
  mfma_16x16<Type>(sums, left, left_half, right, right_half);
  HIPATTN_UNROLL
  for (int e = 0; e < 4; ++e) slots[e] = sums[e];
}

}  // namespace hipattn::kernels
