// Stands in for HIP's header when a kernel is compiled for the emulator. It includes next to nothing, because
// every kernel pays for it.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "emulator/device/buffer_builtins.h"
#include "emulator/device/lane.h"
#include "emulator/device/lane_builtins.h"
#include "emulator/device/lds_builtins.h"
#include "emulator/device/math_builtins.h"
#include "emulator/device/matrix_builtins.h"

// The global namespace takes in the builtins, and no other name of the emulator's.
using namespace hipattn::emulator::builtins;

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)

#define __shared__ _Pragma("GCC error \"the emulator has dynamic LDS only: use HIP_DYNAMIC_SHARED\"")
#define HIP_DYNAMIC_SHARED(type, name) \
  type* const name = static_cast<type*>(::hipattn::emulator::position()->lds);

struct dim3 {
  unsigned x, y, z;
};

#define threadIdx (dim3{::hipattn::emulator::position()->thread, 0, 0})
#define blockIdx (dim3{::hipattn::emulator::position()->workgroup, 0, 0})
#define blockDim (dim3{::hipattn::emulator::position()->threads, 1, 1})
#define gridDim (dim3{::hipattn::emulator::position()->workgroups, 1, 1})

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

// See `note_operand_read` in hip/arch/lanes.h.
#define HIPATTN_ON_OPERAND_READ(address, bytes)      \
  if (::hipattn::emulator::position()->counts_banks) \
  ::hipattn::emulator::runtime->read_operand(::hipattn::emulator::Site::here(), address, bytes)

inline void __syncthreads(HIPATTN_CALL_SITE) { hipattn::emulator::runtime->sync_workgroup(site); }
