// The target whose plans Hopper's hooks join.
#pragma once

#include <string_view>

#include "hipattn/plan.h"

namespace hipattn::host {

inline constexpr std::string_view kHopperTarget = "sm_90";

inline KernelId hopper_kernel(const char* header, const char* body, DType dtype, int size, int variant) {
  return {header, body, dtype, KernelPath::matrix, size, variant, /*is_specialized=*/true};
}

}  // namespace hipattn::host
