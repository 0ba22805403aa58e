// The target whose plans Hopper's hooks join.
#pragma once

#include <string_view>

#include "host/common/features.h"

namespace hipattn::host {

inline constexpr std::string_view kHopperTarget = "sm_90";

inline KernelId hopper_kernel(const KernelSpec& spec, DType dtype, int size, int variant) {
  return {spec.header, spec.body, dtype, KernelPath::matrix, size, variant, /*is_specialized=*/true};
}

}  // namespace hipattn::host
