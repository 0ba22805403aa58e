// The family of the target being compiled, from the table in hipattn/targets.h.
#pragma once

#include "hipattn/targets.h"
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

// The preprocessor compares only numbers, and takes an undefined macro, as of another target, for 0.
#define HIPATTN_ID_cdna2 1
#define HIPATTN_ID_cdna3 2
#define HIPATTN_ID_cdna4 3
#define HIPATTN_ID_rdna3 4
#define HIPATTN_ID_rdna4 5
#define HIPATTN_OR_FAMILY_ID(name, family, vgprs, compute_units) | (__##name##__ * HIPATTN_ID_##family)
#define HIPATTN_OR_VGPRS(name, family, vgprs, compute_units) | (__##name##__ * (vgprs))
#define HIPATTN_FAMILY_IS(family) ((0 HIPATTN_FOR_EACH_TARGET(HIPATTN_OR_FAMILY_ID)) == HIPATTN_ID_##family)

#if HIPATTN_NVIDIA
#define HIPATTN_FAMILY nvidia
#elif HIPATTN_FAMILY_IS(cdna2)
#define HIPATTN_FAMILY cdna2
#define HIPATTN_MFMA 2
#elif HIPATTN_FAMILY_IS(cdna3)
#define HIPATTN_FAMILY cdna3
#define HIPATTN_MFMA 3
#elif HIPATTN_FAMILY_IS(cdna4)
#define HIPATTN_FAMILY cdna4
#define HIPATTN_MFMA 4
#elif HIPATTN_FAMILY_IS(rdna3)
#define HIPATTN_FAMILY rdna3
#define HIPATTN_WMMA 3
#elif HIPATTN_FAMILY_IS(rdna4)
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
