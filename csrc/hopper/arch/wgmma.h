// Hopper's wgmma, which four warps issue together and which runs while they go on. Each warp holds 16 rows of
// the sums, and of a left operand in registers, laid out as in nvidia_mma.h.
#pragma once

#include "hip/tile/elements.h"

namespace hipattn::kernels {

// A build's other NVIDIA targets compile a portable body in place of each of Hopper's, and never run it.
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
inline constexpr bool kHasWgmma = true;
#else
inline constexpr bool kHasWgmma = false;
#endif

// Names a matrix in LDS whose rows are 128 bytes, with each chunk's place XORed with its row. `panel_bytes`
// lead to the next 64 columns.
HIPATTN_DEVICE uint64_t matrix_descriptor(uint32_t address, uint32_t panel_bytes) {
  constexpr uint64_t kEightRowsAndSwizzle = uint64_t{1024 / 16} << 32 | uint64_t{1} << 62;
  return kEightRowsAndSwizzle | (panel_bytes / 16 << 16) + address / 16;
}

// Before the first wgmma that uses registers which other instructions wrote.
HIPATTN_DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
HIPATTN_DEVICE void wgmma_close_group() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int Pending>
HIPATTN_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Keeps the compiler from moving a register's use across a wait.
HIPATTN_DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }

// Lets wgmma and bulk copies see what other instructions wrote to LDS.
HIPATTN_DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// clang-format off
#define HIPATTN_SUMS_8(c) "+f"(top[c]), "+f"(top[(c) + 1]), "+f"(bottom[c]), "+f"(bottom[(c) + 1])
#define HIPATTN_32_FROM(c) HIPATTN_SUMS_8(c), HIPATTN_SUMS_8((c) + 2), HIPATTN_SUMS_8((c) + 4), HIPATTN_SUMS_8((c) + 6)
#define HIPATTN_SUMS_32 HIPATTN_32_FROM(0)
#define HIPATTN_SUMS_64 HIPATTN_SUMS_32, HIPATTN_32_FROM(8)
#define HIPATTN_SUMS_128 HIPATTN_SUMS_64, HIPATTN_32_FROM(16), HIPATTN_32_FROM(24)
#define HIPATTN_SUMS_192 HIPATTN_SUMS_128, HIPATTN_32_FROM(32), HIPATTN_32_FROM(40)
#define HIPATTN_NAMES_32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define HIPATTN_NAMES_64 HIPATTN_NAMES_32 ", " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define HIPATTN_NAMES_128 HIPATTN_NAMES_64 ", " \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define HIPATTN_NAMES_192 HIPATTN_NAMES_128 ", " \
  "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, " \
  "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define HIPATTN_WGMMA_OF(type, n, operands, ...) \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n type " {" HIPATTN_NAMES_##n "}, " operands \
               : HIPATTN_SUMS_##n : __VA_ARGS__)
#define HIPATTN_WGMMA(...) \
  if constexpr (Type == DType::f16) { HIPATTN_WGMMA_OF("k16.f32.f16.f16", __VA_ARGS__); } \
  else { HIPATTN_WGMMA_OF("k16.f32.bf16.bf16", __VA_ARGS__); }

// 64 rows x `Columns`, over 32 bytes of depth. `top` and `bottom` are a lane's two rows of sums, which it
// overwrites unless it `Adds`.
template <DType Type, int Columns, bool Adds, bool RightIsDepthMinor, DType Held>
HIPATTN_DEVICE void wgmma(float* top, float* bottom, const Run<Held, 8>& left, uint64_t right) {
#define HIPATTN_INPUTS "r"(left.word[0]), "r"(left.word[1]), "r"(left.word[2]), "r"(left.word[3]), "l"(right), \
                       "n"(Adds ? 1 : 0), "n"(RightIsDepthMinor ? 0 : 1)
  if constexpr (Type == DType::e4m3fn) {
    static_assert(Columns == 64 && RightIsDepthMinor);
    HIPATTN_WGMMA_OF("k32.f32.e4m3.e4m3", 64, "{%32, %33, %34, %35}, %36, %37, 1, 1;", HIPATTN_INPUTS);
  } else if constexpr (Columns == 32) {
    HIPATTN_WGMMA(32, "{%16, %17, %18, %19}, %20, %21, 1, 1, %22;", HIPATTN_INPUTS)
  } else if constexpr (Columns == 64) {
    HIPATTN_WGMMA(64, "{%32, %33, %34, %35}, %36, %37, 1, 1, %38;", HIPATTN_INPUTS)
  } else {
    HIPATTN_WGMMA(128, "{%64, %65, %66, %67}, %68, %69, 1, 1, %70;", HIPATTN_INPUTS)
  }
#undef HIPATTN_INPUTS
}

// The same with a left operand in LDS.
template <DType Type, int Columns, bool Adds, bool RightIsDepthMinor, bool LeftIsDepthMinor>
HIPATTN_DEVICE void wgmma(float* top, float* bottom, uint64_t left, uint64_t right) {
#define HIPATTN_INPUTS "l"(left), "l"(right), "n"(Adds ? 1 : 0), "n"(LeftIsDepthMinor ? 0 : 1), \
                       "n"(RightIsDepthMinor ? 0 : 1)
  if constexpr (Columns == 64) {
    HIPATTN_WGMMA(64, "%32, %33, %34, 1, 1, %35, %36;", HIPATTN_INPUTS)
  } else if constexpr (Columns == 128) {
    HIPATTN_WGMMA(128, "%64, %65, %66, 1, 1, %67, %68;", HIPATTN_INPUTS)
  } else if constexpr (Columns == 32) {
    HIPATTN_WGMMA(32, "%16, %17, %18, 1, 1, %19, %20;", HIPATTN_INPUTS)
  } else {
    static_assert(Columns == 192);
    HIPATTN_WGMMA(192, "%96, %97, %98, 1, 1, %99, %100;", HIPATTN_INPUTS)
  }
#undef HIPATTN_INPUTS
}
// clang-format on

}  // namespace hipattn::kernels
