// AMD's MFMA and WMMA builtins, each on the targets where clang has it. The runtime does the arithmetic.
#pragma once

#include "emulator/device/lane.h"

namespace hipattn::emulator {

#ifdef __gfx90a__
inline constexpr bool kFlushes16BitProducts = true;
#else
inline constexpr bool kFlushes16BitProducts = false;
#endif

#ifdef __gfx942__
inline constexpr Element kFp8 = Element::e4m3fnuz;
#else
inline constexpr Element kFp8 = Element::e4m3fn;
#endif

// Out of line, so that each use costs the compiler one call.
template <int Tile, int Depth, Element Type, RowRun Run, class Operand, class Result>
__attribute__((noinline)) Result multiply(Operand a, Operand b, Result accumulator, Site site) {
  constexpr int kBytes = Type == Element::f32 ? 4 : Type == Element::f16 || Type == Element::bf16 ? 2 : 1;
  static constexpr MatrixInstruction kInstruction = {Tile, Depth, sizeof(Operand) / kBytes,
                                                     Type, Run,   kFlushes16BitProducts && kBytes == 2};
  const MatrixOperands operands = {&kInstruction, &a, &b, reinterpret_cast<float*>(&accumulator)};
  runtime->multiply(site, &operands);
  return accumulator;
}

#define HIPATTN_DEFINE_MFMA(name, tile, depth, element, Operand, Result)                               \
  inline Result __builtin_amdgcn_mfma_f32_##name(Operand a, Operand b, Result c, int cbsz, int abid,   \
                                                 int blgp, HIPATTN_CALL_SITE) {                        \
    if ((cbsz | abid | blgp) != 0) runtime->fail(site, "MFMA's cbsz, abid and blgp are not emulated"); \
    return multiply<tile, depth, element, RowRun::four>(a, b, c, site);                                \
  }

#define HIPATTN_DEFINE_WMMA(name, element, run, Operand)                                  \
  inline Float8 __builtin_amdgcn_wmma_f32_16x16x16_##name(Operand a, Operand b, Float8 c, \
                                                          HIPATTN_CALL_SITE) {            \
    return multiply<16, 16, element, run>(a, b, c, site);                                 \
  }

namespace builtins {

#ifdef __GFX9__
HIPATTN_DEFINE_MFMA(16x16x4f32, 16, 4, Element::f32, float, Float4)
HIPATTN_DEFINE_MFMA(32x32x2f32, 32, 2, Element::f32, float, Float16)
HIPATTN_DEFINE_MFMA(16x16x16f16, 16, 16, Element::f16, Half4, Float4)
HIPATTN_DEFINE_MFMA(32x32x8f16, 32, 8, Element::f16, Half4, Float16)
HIPATTN_DEFINE_MFMA(16x16x16bf16_1k, 16, 16, Element::bf16, Short4, Float4)
HIPATTN_DEFINE_MFMA(32x32x8bf16_1k, 32, 8, Element::bf16, Short4, Float16)
#endif

#if defined(__gfx942__) || defined(__gfx950__)
HIPATTN_DEFINE_MFMA(16x16x32_fp8_fp8, 16, 32, kFp8, int64_t, Float4)
HIPATTN_DEFINE_MFMA(32x32x16_fp8_fp8, 32, 16, kFp8, int64_t, Float16)
#endif

#ifdef __gfx950__
HIPATTN_DEFINE_MFMA(16x16x32_f16, 16, 32, Element::f16, Half8, Float4)
HIPATTN_DEFINE_MFMA(32x32x16_f16, 32, 16, Element::f16, Half8, Float16)
HIPATTN_DEFINE_MFMA(16x16x32_bf16, 16, 32, Element::bf16, Bfloat8, Float4)
HIPATTN_DEFINE_MFMA(32x32x16_bf16, 32, 16, Element::bf16, Bfloat8, Float16)
#endif

#ifdef __GFX11__
HIPATTN_DEFINE_WMMA(f16_w32, Element::f16, RowRun::one, Half16)
HIPATTN_DEFINE_WMMA(bf16_w32, Element::bf16, RowRun::one, Short16)
#endif

#ifdef __GFX12__
HIPATTN_DEFINE_WMMA(f16_w32_gfx12, Element::f16, RowRun::eight, Half8)
HIPATTN_DEFINE_WMMA(bf16_w32_gfx12, Element::bf16, RowRun::eight, Short8)
HIPATTN_DEFINE_WMMA(fp8_fp8_w32_gfx12, kFp8, RowRun::eight, Int2)
#endif

}  // namespace builtins

#undef HIPATTN_DEFINE_MFMA
#undef HIPATTN_DEFINE_WMMA

}  // namespace hipattn::emulator
