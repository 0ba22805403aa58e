// The cosines and sines as kernels take them, for a rotation of its own and for one in an append.
#pragma once

#include <algorithm>

#include "hip/kv_cache/args.h"
#include "host/common/checks.h"

namespace hipattn::host {

inline kernels::RotaryArgs rotary_tables(const TensorView<2>& cos, const TensorView<2>& sin,
                                         bool interleaved) {
  return {{cos.data, cos.stride[0], cos.stride[1]},
          {sin.data, sin.stride[0], sin.stride[1]},
          cos.dtype,
          static_cast<int>(std::min(cos.size[0], kMaxCount)),
          interleaved,
          has_aligned_runs(cos, 1) && has_aligned_runs(sin, 1)};
}

}  // namespace hipattn::host
