// A barrier for a workgroup that shares data through LDS alone.
#pragma once

#include "hip/arch/lanes.h"

namespace hipattn::kernels {

// On RDNA, workgroup_sync also waits for the wavefront's loads from memory, and then empties its first cache.
HIPATTN_DEVICE void lds_sync() {
#if defined(HIPATTN_WMMA) && defined(__HIPCC__) && __clang_major__ >= 20
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup", "local");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup", "local");
#else
  workgroup_sync();
#endif
}

}  // namespace hipattn::kernels
