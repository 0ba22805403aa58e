// 1x1 convolution and its gradients. All tensors of a call have one type, f16, bf16 or f32, and any strides.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "hipattn/plan.h"
#include "hipattn/queue.h"
#include "hipattn/tensor.h"

namespace hipattn {

struct Conv1x1Inputs {
  TensorView<4> x;                      // [N, C, H, W]
  TensorView<2> weight;                 // [K, C]
  std::array<int64_t, 2> stride{1, 1};  // over H and W
};

struct Conv1x1Params : Conv1x1Inputs {
  std::optional<TensorView<1>> bias;  // [K]
  TensorView<4> out;                  // [N, K, ceil(H / stride[0]), ceil(W / stride[1])]
};

// Only the gradients that are given are computed.
struct Conv1x1BackwardParams : Conv1x1Inputs {
  TensorView<4> grad_out;
  std::optional<TensorView<4>> grad_x;
  std::optional<TensorView<2>> grad_weight;
  std::optional<TensorView<1>> grad_bias;
};

struct Conv1x1Plan {
  KernelPath path = KernelPath::scalar;
  int64_t workspace_bytes = 0;  // always 0

  // Internal.
  Launch product;
  detail::PlanBasis<Conv1x1Params> basis;
};

struct Conv1x1BackwardPlan {
  KernelPath path = KernelPath::scalar;
  int64_t workspace_bytes = 0;

  // Internal. A launch that the call does not need has no workgroups.
  Launch clear_grad_x;  // where the stride skips pixels
  Launch grad_x;
  Launch grad_weight;  // and the bias's, in splits of the pixels
  Launch merge;
  int pixel_splits = 1;
  detail::PlanBasis<Conv1x1BackwardParams> basis;
};

// The shape of `out`. Throws InvalidArgument for bad inputs.
std::array<int64_t, 4> conv1x1_output_size(const Conv1x1Inputs& inputs);

// A plan reads shapes, strides and the alignment of addresses, and serves any call in which those are the
// same. Throws InvalidArgument for bad parameters, and DeviceError for a forced path that can't be used.
Conv1x1Plan plan_conv1x1(const Conv1x1Params& params, const Device& device,
                         KernelPath path = KernelPath::automatic);
Conv1x1BackwardPlan plan_conv1x1_backward(const Conv1x1BackwardParams& params, const Device& device,
                                          KernelPath path = KernelPath::automatic);

Explanation explain_conv1x1(const Conv1x1Params& params, const Device& device,
                            KernelPath path = KernelPath::automatic);
Explanation explain_conv1x1_backward(const Conv1x1BackwardParams& params, const Device& device,
                                     KernelPath path = KernelPath::automatic);

// `workspace` holds plan.workspace_bytes, aligned to 16 bytes, with any contents.
void launch_conv1x1(const Conv1x1Params& params, const Conv1x1Plan& plan, void* workspace, Queue& queue);
void launch_conv1x1_backward(const Conv1x1BackwardParams& params, const Conv1x1BackwardPlan& plan,
                             void* workspace, Queue& queue);

}  // namespace hipattn
