// Plans the product for Hopper's own kernel, hopper/conv1x1/gemm.h.
#pragma once

#include <optional>

#include "host/conv1x1/gemm.h"

namespace hipattn::host {

// Nothing, if the ordinary kernel should run.
std::optional<KernelId> hopper_kernel(const Gemm& given, const Device& device);
bool is_hopper(const KernelId& kernel);

Launch hopper_launch(const Gemm& given, const KernelId& kernel, const Device& device);
kernels::GemmArgs hopper_args(const Gemm& given, const Launch& launch, const Device& device);

}  // namespace hipattn::host
