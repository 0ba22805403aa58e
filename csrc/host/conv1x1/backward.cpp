// The convolution's gradients, from the forward's kernels:
//
//   grad_x        grad_out * weight, written to the pixels that the stride visits. The others are cleared
//                 first, by a GEMM of no depth.
//   grad_weight   grad_out^T * x, summed over splits of the pixels, which a second kernel adds in order
//   grad_bias     the sums of that GEMM's left rows
#include <algorithm>

#include "host/conv1x1/inputs.h"

namespace hipattn {
namespace {

using host::Gemm;
using kernels::ceil_div;
using Params = Conv1x1BackwardParams;

void check_against_plan(const Params& params, const Conv1x1BackwardPlan& plan, const Device& device) {
  const Params& planned = plan.basis.params;
  host::LaunchChecker check(plan.basis.device, device);
  host::compare_conv1x1_inputs(check, planned, params);
  check.input("grad_out", planned.grad_out, params.grad_out);
  check.output("grad_x", planned.grad_x, params.grad_x);
  check.output("grad_weight", planned.grad_weight, params.grad_weight);
  check.output("grad_bias", planned.grad_bias, params.grad_bias);
}

Gemm clearing_gemm(const TensorView<4>& grad_x) {
  TensorView<4> no_channels = grad_x;
  no_channels.size[1] = 0;
  const auto no_weights = dense_view<2>(nullptr, grad_x.dtype, {grad_x.size[1], 0});
  return host::gemm_over_channels(no_channels, host::weight_matrix(no_weights), std::nullopt, grad_x);
}

Gemm grad_x_gemm(const Params& params, const TensorView<4>& grad_x) {
  return host::gemm_over_channels(params.grad_out, host::weight_matrix(params.weight).transposed(),
                                  std::nullopt, host::visited_pixels(grad_x, params.stride));
}

Gemm grad_weight_gemm(const Params& params) {
  TensorView<4> x = host::visited_pixels(params.x, params.stride);
  if (!params.grad_weight) x.size[1] = 0;
  Gemm gemm;
  gemm.left = host::pixel_matrix(params.grad_out).transposed();
  gemm.right = host::pixel_matrix(x).transposed();
  gemm.writes_partials = true;
  return gemm;
}

// One split's share of the workspace.
struct Partials {
  static constexpr int64_t kRun = 8;  // the columns are padded to whole sectors, which also suits every store

  Partials(const Params& params, const Gemm& gemm) : rows(gemm.rows()) {
    pitch = ceil_div(gemm.columns(), kRun) * kRun;
    if (params.grad_bias) {
      row_sum_column = pitch;
      pitch += kRun;
    }
  }
  int64_t elements() const { return rows * pitch; }

  int64_t rows;
  int64_t pitch;
  int64_t row_sum_column = -1;
};

// As many as fill the device once, while each still has enough steps to pay for writing its sums.
int choose_pixel_splits(const Gemm& gemm, const KernelId& kernel, const Device& device) {
  constexpr int kEnoughSteps = 8;
  constexpr int kEnoughPixels = 256;
  const kernels::GemmTiles tiles = host::tiles_of(kernel, device);
  const int64_t fewest_steps = std::min(kEnoughSteps, kEnoughPixels / tiles.depth);
  const int64_t steps = std::max<int64_t>(ceil_div<int64_t>(gemm.depth(), tiles.depth), 1);
  const int64_t room =
      int64_t{device.compute_units} * tiles.occupancy / host::gemm_launch(gemm, kernel, device).workgroups;
  const int64_t splits = std::max<int64_t>(std::min(room, steps / fewest_steps), 1);
  return static_cast<int>(ceil_div(steps, ceil_div(steps, splits)));
}

int merge_lanes_log2(int splits) {
  constexpr int kMostLog2 = 4;
  int log2 = 0;
  while (log2 < kMostLog2 && (kernels::kMergeLoadsInFlight << log2) < splits) ++log2;
  return log2;
}

void plan_grad_weight(const Params& params, const Device& device, Conv1x1BackwardPlan& plan) {
  const Gemm gemm = grad_weight_gemm(params);
  const Partials partials(params, gemm);
  plan.grad_weight.kernel = host::choose_gemm_kernel(gemm, device, plan.path);
  if (partials.elements() == 0) return;
  host::require_count("weight's number of elements", partials.elements());

  const KernelId& kernel = plan.grad_weight.kernel;
  plan.pixel_splits = choose_pixel_splits(gemm, kernel, device);
  plan.grad_weight = host::gemm_launch(gemm, kernel, device, plan.pixel_splits);
  plan.workspace_bytes = plan.pixel_splits * partials.elements() * int64_t{sizeof(float)};

  const int64_t workgroup_elements = kernels::kGemmMergeThreads >> merge_lanes_log2(plan.pixel_splits);
  plan.merge = {{"hip/conv1x1/merge.h", "Conv1x1Merge"},
                ceil_div(partials.elements(), workgroup_elements),
                kernels::kGemmMergeThreads,
                kernels::kGemmMergeThreads * int{sizeof(float)}};
}

kernels::MergeArgs merge_args(const Params& params, const kernels::GemmArgs& product, int splits) {
  kernels::MergeArgs args{};
  args.partials = product.partials;
  args.splits = splits;
  args.rows = product.rows;
  args.columns = product.columns;
  args.row_sum_column = product.row_sum_column;
  args.partial_pitch = kernels::Divisor::of(product.partial_pitch);
  args.split_lanes_log2 = merge_lanes_log2(splits);
  args.dtype = params.x.dtype;
  if (params.grad_weight) {
    args.out = params.grad_weight->data;
    args.row_stride = params.grad_weight->stride[0];
    args.column_stride = params.grad_weight->stride[1];
  }
  if (params.grad_bias) {
    args.row_sums = params.grad_bias->data;
    args.row_sum_stride = params.grad_bias->stride[0];
  }
  return args;
}

kernels::GemmArgs grad_weight_args(const Params& params, const Conv1x1BackwardPlan& plan, void* workspace,
                                   const Device& device) {
  const Gemm gemm = grad_weight_gemm(params);
  const Partials partials(params, gemm);
  host::require_workspace(workspace, plan.workspace_bytes);
  host::check_gemm_layout(gemm, plan.grad_weight, device, plan.pixel_splits);
  kernels::GemmArgs args = host::gemm_args(gemm, plan.grad_weight, device, plan.pixel_splits);
  args.partials = static_cast<float*>(workspace);
  args.partial_pitch = static_cast<int>(partials.pitch);
  args.row_sum_column = static_cast<int>(partials.row_sum_column);
  return args;
}

}  // namespace

Conv1x1BackwardPlan plan_conv1x1_backward(const Params& params, const Device& device, KernelPath path) {
  const std::array<int64_t, 4> size = conv1x1_output_size(params);
  const DType dtype = params.x.dtype;
  host::require_tensor("grad_out", params.grad_out, dtype, size);
  if (params.grad_x) host::require_tensor("grad_x", *params.grad_x, dtype, params.x.size);
  if (params.grad_weight) host::require_tensor("grad_weight", *params.grad_weight, dtype, params.weight.size);
  if (params.grad_bias) host::require_tensor("grad_bias", *params.grad_bias, dtype, {size[1]});

  Conv1x1BackwardPlan plan{.basis = {host::device_for_path(device, path), params}};
  const Device& planned = plan.basis.device;
  plan.path = host::choose_path("conv1x1", path, {host::matrix_obstacle(planned, params.x.dtype)}, planned);
  if (params.grad_x) {
    if (size[2] != params.x.size[2] || size[3] != params.x.size[3]) {
      plan.clear_grad_x = host::plan_gemm(clearing_gemm(*params.grad_x), planned, plan.path);
    }
    plan.grad_x = host::plan_gemm(grad_x_gemm(params, *params.grad_x), planned, plan.path);
  }
  plan_grad_weight(params, planned, plan);
  return plan;
}

Explanation explain_conv1x1_backward(const Params& params, const Device& device, KernelPath path) {
  const Conv1x1BackwardPlan plan = plan_conv1x1_backward(params, device, path);
  // It describes the last GEMM.
  const bool is_grad_x = plan.grad_weight.workgroups == 0 && params.grad_x;
  Explanation explanation = host::explain_conv1x1_launches(
      {plan.clear_grad_x, plan.grad_x, plan.grad_weight, plan.merge},
      is_grad_x ? grad_x_gemm(params, *params.grad_x) : grad_weight_gemm(params),
      (is_grad_x ? plan.grad_x : plan.grad_weight).kernel, device, path);
  explanation.tiles.emplace_back("pixel_splits", plan.pixel_splits);
  explanation.workspace_bytes = plan.workspace_bytes;
  return explanation;
}

void launch_conv1x1_backward(const Params& params, const Conv1x1BackwardPlan& plan, void* workspace,
                             Queue& queue) {
  // Every check comes before the first launch.
  check_against_plan(params, plan, queue.device());
  const Device& device = plan.basis.device;
  kernels::GemmArgs grad_weight{};
  kernels::MergeArgs merge{};
  if (plan.grad_weight.workgroups > 0) {
    grad_weight = grad_weight_args(params, plan, workspace, device);
    merge = merge_args(params, grad_weight, plan.pixel_splits);
  }
  if (params.grad_x) {
    const Gemm grad_x = grad_x_gemm(params, *params.grad_x);
    host::check_gemm_layout(grad_x, plan.grad_x, device);
    if (plan.clear_grad_x.workgroups > 0) {
      const Gemm clear = clearing_gemm(*params.grad_x);
      host::check_gemm_layout(clear, plan.clear_grad_x, device);
      host::enqueue_gemm(clear, plan.clear_grad_x, device, queue);
    }
    host::enqueue_gemm(grad_x, plan.grad_x, device, queue);
  }
  queue.launch(plan.grad_weight, &grad_weight);
  queue.launch(plan.merge, &merge);
}

}  // namespace hipattn
