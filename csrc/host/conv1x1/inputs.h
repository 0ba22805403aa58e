// What the convolution's forward and backward plans share.
#pragma once

#include <initializer_list>

#include "host/common/path_choice.h"
#include "host/common/plan_basis.h"
#include "host/conv1x1/dispatch.h"

namespace hipattn::host {

// What a launch must share with its plan.
inline void compare_conv1x1_inputs(LaunchChecker& check, const Conv1x1Inputs& planned,
                                   const Conv1x1Inputs& inputs) {
  check.input("x", planned.x, inputs.x);
  check.input("weight", planned.weight, inputs.weight);
  check.option("stride[0]", planned.stride[0], inputs.stride[0]);
  check.option("stride[1]", planned.stride[1], inputs.stride[1]);
}

// Checks the inputs, and returns the shape of `out`.
std::array<int64_t, 4> checked_output_size(const Conv1x1Inputs& inputs,
                                           const std::optional<TensorView<1>>& bias);

// The pixels of `image` that the stride visits.
TensorView<4> visited_pixels(TensorView<4> image, const std::array<int64_t, 2>& stride);

// Lists the launches that have workgroups, and describes the kernel `product`, which computes `gemm`.
Explanation explain_conv1x1_launches(std::initializer_list<Launch> launches, const Gemm& gemm,
                                     const KernelId& product, const Device& device, KernelPath requested);

}  // namespace hipattn::host
