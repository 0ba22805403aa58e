// What the convolution's forward and backward plans share.
#pragma once

#include <initializer_list>

#include "host/common/checks.h"
#include "host/common/path_choice.h"
#include "host/conv1x1/dispatch.h"

namespace hipattn::host {

// See plan_basis.h.
template <class Visitor>
void list_conv1x1_inputs(const Conv1x1Inputs& inputs, Visitor& visitor) {
  visitor.input("x", inputs.x);
  visitor.input("weight", inputs.weight);
  visitor.option("stride[0]", inputs.stride[0]);
  visitor.option("stride[1]", inputs.stride[1]);
}

// Checks the inputs, and returns the shape of `out`.
std::array<int64_t, 4> checked_output_size(const Conv1x1Inputs& inputs,
                                           const std::optional<TensorView<1>>& bias);

// The pixels of `image` that the stride visits.
TensorView<4> visited_pixels(TensorView<4> image, const std::array<int64_t, 2>& stride);

KernelPath choose_conv1x1_path(const Conv1x1Inputs& inputs, const Device& device, KernelPath requested);

// Lists the launches that have workgroups, and describes the kernel `product`, which computes `gemm`.
Explanation explain_conv1x1_launches(std::initializer_list<Launch> launches, const Gemm& gemm,
                                     const KernelId& product, const Device& device, KernelPath requested);

}  // namespace hipattn::host
