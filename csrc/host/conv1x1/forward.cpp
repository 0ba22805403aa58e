#include "hipattn/conv1x1.h"

#include "host/conv1x1/inputs.h"

namespace hipattn {
namespace {

void check_against_plan(const Conv1x1Params& params, const Conv1x1Plan& plan, const Device& device) {
  const Conv1x1Params& planned = plan.basis.params;
  host::LaunchChecker check(plan.basis.device, device);
  host::compare_conv1x1_inputs(check, planned, params);
  check.input("bias", planned.bias, params.bias);
  check.output("out", planned.out, params.out);
}

host::Gemm forward_gemm(const Conv1x1Params& params) {
  return host::gemm_over_channels(host::visited_pixels(params.x, params.stride),
                                  host::weight_matrix(params.weight), params.bias, params.out);
}

}  // namespace

Conv1x1Plan plan_conv1x1(const Conv1x1Params& params, const Device& device, KernelPath path) {
  host::require_tensor("out", params.out, params.x.dtype, host::checked_output_size(params, params.bias));

  Conv1x1Plan plan{.basis = {host::device_for_path(device, path), params}};
  const Device& planned = plan.basis.device;
  plan.path = host::choose_path("conv1x1", path, {host::matrix_obstacle(planned, params.x.dtype)}, planned);
  plan.product = host::plan_gemm(forward_gemm(params), planned, plan.path);
  return plan;
}

Explanation explain_conv1x1(const Conv1x1Params& params, const Device& device, KernelPath path) {
  const Conv1x1Plan plan = plan_conv1x1(params, device, path);
  return host::explain_conv1x1_launches({plan.product}, forward_gemm(params), plan.product.kernel, device,
                                        path);
}

void launch_conv1x1(const Conv1x1Params& params, const Conv1x1Plan& plan, void* /*workspace*/, Queue& queue) {
  check_against_plan(params, plan, queue.device());
  const host::Gemm gemm = forward_gemm(params);
  host::check_gemm_layout(gemm, plan.product, plan.basis.device);
  host::enqueue_gemm(gemm, plan.product, plan.basis.device, queue);
}

}  // namespace hipattn
