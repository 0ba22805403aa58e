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

#elif (defined(HIPATTN_MFMA) || defined(HIPATTN_WMMA)) && HIPATTN_IS_ROCWMMA_TARGET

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
