// The fragment library, as `wmma_library`: rocWMMA on the targets where the build's probe compiled it, and
// nvcuda::wmma on NVIDIA. HIPATTN_HAS_WMMA_LIBRARY says whether this pass of the compiler has one.
#pragma once

#include "hip/arch/target.h"
#include "hipattn_build_config.h"

#if HIPATTN_NVIDIA

#include <cuda_bf16.h>
#include <mma.h>
#define HIPATTN_HAS_WMMA_LIBRARY 1
namespace hipattn::kernels {
namespace wmma_library = nvcuda::wmma;
using LibraryHalf = __half;
using LibraryBfloat = __nv_bfloat16;
}  // namespace hipattn::kernels

#elif (__gfx90a__ && HIPATTN_ROCWMMA_gfx90a) || (__gfx942__ && HIPATTN_ROCWMMA_gfx942) ||   \
    (__gfx950__ && HIPATTN_ROCWMMA_gfx950) || (__gfx1100__ && HIPATTN_ROCWMMA_gfx1100) ||   \
    (__gfx1101__ && HIPATTN_ROCWMMA_gfx1101) || (__gfx1102__ && HIPATTN_ROCWMMA_gfx1102) || \
    (__gfx1103__ && HIPATTN_ROCWMMA_gfx1103) || (__gfx1150__ && HIPATTN_ROCWMMA_gfx1150) || \
    (__gfx1151__ && HIPATTN_ROCWMMA_gfx1151) || (__gfx1152__ && HIPATTN_ROCWMMA_gfx1152) || \
    (__gfx1153__ && HIPATTN_ROCWMMA_gfx1153) || (__gfx1200__ && HIPATTN_ROCWMMA_gfx1200) || \
    (__gfx1201__ && HIPATTN_ROCWMMA_gfx1201)

#include <rocwmma/rocwmma.hpp>
#define HIPATTN_HAS_WMMA_LIBRARY 1
namespace hipattn::kernels {
namespace wmma_library = rocwmma;
using LibraryHalf = rocwmma::float16_t;
using LibraryBfloat = rocwmma::bfloat16_t;
}  // namespace hipattn::kernels

#else
#define HIPATTN_HAS_WMMA_LIBRARY 0
#endif
