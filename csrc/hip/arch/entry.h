// The one `__global__` function. A kernel body is a class template over <DType, KernelPath, size, variant>:
//
//   using Args = ...;                      // trivially copyable, and the same on every target
//   static constexpr int kThreads;         // these two may differ between targets
//   static constexpr int kWorkgroupsPerCu;  // the occupancy that its VGPRs should allow
//   static constexpr int kLdsBytes;        // what its plan asks for, if it uses any
//   static HIPATTN_DEVICE void run(const Args& args, unsigned workgroup, char* lds);
#pragma once

#include "hip/arch/target.h"

namespace hipattn::kernels {

// A tile table's occupancy is that of its family's largest GPUs. The smaller ones would spill at it.
#if defined(HIPATTN_WMMA) && (0 HIPATTN_FOR_EACH_TARGET(HIPATTN_OR_VGPRS)) == 1024
inline constexpr int kThirdsOfVgprs = 2;
#else
inline constexpr int kThirdsOfVgprs = 3;
#endif

// The second launch bound counts workgroups on a multiprocessor in CUDA, and wavefronts on a SIMD in HIP.
template <class Body>
constexpr int occupancy_bound() {
  constexpr int kSimds = 4;
  constexpr int kWaves = Body::kWorkgroupsPerCu * Body::kThreads / kWaveSize * kThirdsOfVgprs / 3;
  return HIPATTN_NVIDIA ? Body::kWorkgroupsPerCu : (kWaves + kSimds - 1) / kSimds;
}

template <class Body>
inline constexpr int kOccupancyBound = occupancy_bound<Body>();

template <class Body, class = void>
inline constexpr int kLdsBytesOf = 0;
template <class Body>
inline constexpr int kLdsBytesOf<Body, decltype(void(Body::kLdsBytes))> = Body::kLdsBytes;

#if HIPATTN_NVIDIA
#define HIPATTN_KERNEL_ARGUMENT const __grid_constant__
#define HIPATTN_DECLARE_LDS(name) extern __shared__ __align__(1024) uint4 name[];  // for hardware swizzles
#else
#define HIPATTN_KERNEL_ARGUMENT const
#define HIPATTN_DECLARE_LDS(name) HIP_DYNAMIC_SHARED(uint4, name)
#endif

// Clang copies a by-value argument that has many uses: it then holds every field in a register from the
// start, and forgets that its pointers are global.
template <class Args>
HIPATTN_DEVICE const Args& arguments_in_place([[maybe_unused]] const Args& first_argument) {
#if defined(__HIPCC__) && HIPATTN_DEVICE_PASS
  return *(const Args*)__builtin_amdgcn_kernarg_segment_ptr();  // only this cast changes an address space
#else
  return first_argument;
#endif
}

// `first_workgroup` is not 0 only when a queue slices a grid that is too large for one launch.
template <class Body>
__global__ void __launch_bounds__(Body::kThreads, kOccupancyBound<Body>)
    entry(HIPATTN_KERNEL_ARGUMENT typename Body::Args args, unsigned first_workgroup) {
#if HIPATTN_DEVICE_PASS
#if defined(HIPATTN_ISA_REPORT)
  // A code object does not record dynamic LDS, so the report reads it from the size of this variable.
  [[gnu::used]] static __device__ char lds_bytes_and_one[kLdsBytesOf<Body> + 1];
#endif
  HIPATTN_DECLARE_LDS(lds)
  Body::run(arguments_in_place(args), first_workgroup + blockIdx.x, reinterpret_cast<char*>(lds));
#endif
}

}  // namespace hipattn::kernels
