// The family of the target being compiled. Families list exact targets: gfx1250, for one, defines __GFX12__
// but lacks gfx1201's WMMA. host/common/device.cpp holds the same list by name.
#pragma once

#include "hipattn/types.h"

#if defined(__NVCC__)
#include <cuda_runtime.h>
#define HIPATTN_NVIDIA 1
#else
#include <hip/hip_runtime.h>
#define HIPATTN_NVIDIA 0
#endif

#if defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__)
#define HIPATTN_DEVICE_PASS 1
#else
#define HIPATTN_DEVICE_PASS 0
#endif

#if HIPATTN_NVIDIA
#define HIPATTN_FAMILY nvidia
#elif defined(__gfx90a__)
#define HIPATTN_FAMILY cdna2
#define HIPATTN_MFMA 2
#elif defined(__gfx942__)
#define HIPATTN_FAMILY cdna3
#define HIPATTN_MFMA 3
#elif defined(__gfx950__)
#define HIPATTN_FAMILY cdna4
#define HIPATTN_MFMA 4
#elif defined(__gfx1100__) || defined(__gfx1101__) || defined(__gfx1102__) || defined(__gfx1103__) || \
    defined(__gfx1150__) || defined(__gfx1151__) || defined(__gfx1152__) || defined(__gfx1153__)
#define HIPATTN_FAMILY rdna3
#define HIPATTN_WMMA 3
#elif defined(__gfx1200__) || defined(__gfx1201__)
#define HIPATTN_FAMILY rdna4
#define HIPATTN_WMMA 4
#elif defined(__GFX7__) || defined(__GFX8__) || defined(__GFX9__)
#define HIPATTN_FAMILY scalar64
#else
#define HIPATTN_FAMILY scalar32
#endif

#define HIPATTN_DEVICE __device__ __forceinline__

// The emulator's compiler is free to keep loops rolled, which keeps its builds short.
#if defined(__HIPCC__) || defined(__NVCC__)
#define HIPATTN_UNROLL _Pragma("unroll")
#define HIPATTN_NO_UNROLL _Pragma("unroll 1")
#define HIPATTN_LAMBDA __attribute__((always_inline))
#else
#define HIPATTN_UNROLL
#define HIPATTN_NO_UNROLL
#define HIPATTN_LAMBDA
#endif

namespace hipattn::kernels {

inline constexpr Family kFamily = Family::HIPATTN_FAMILY;
inline constexpr int kWaveSize = wave_size(kFamily);

}  // namespace hipattn::kernels
