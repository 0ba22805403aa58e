#include "host/conv1x1/inputs.h"

#include <algorithm>
#include <iterator>

#include "host/common/limits.h"
#include "host/conv1x1/gemm.h"

namespace hipattn {

std::array<int64_t, 4> conv1x1_output_size(const Conv1x1Inputs& inputs) {
  using namespace host;
  const TensorView<4>& x = inputs.x;
  require(is_float(x.dtype), "x must be f16, bf16 or f32, but is ", x.dtype);
  require(*std::min_element(x.size.begin(), x.size.end()) >= 0, "x has a negative size: ", x.size);
  require(inputs.weight.size[0] >= 0, "weight has a negative size: ", inputs.weight.size);
  require_tensor("weight", inputs.weight, x.dtype, {inputs.weight.size[0], x.size[1]});
  require(inputs.stride[0] > 0 && inputs.stride[1] > 0, "stride must be positive, but is ", inputs.stride);
  check_conv1x1_sizes(x.size, inputs.weight.size[0]);
  std::array<int64_t, 4> size = visited_pixels(x, inputs.stride).size;
  size[1] = inputs.weight.size[0];
  return size;
}

namespace host {

TensorView<4> visited_pixels(TensorView<4> image, const std::array<int64_t, 2>& stride) {
  for (const int dim : {2, 3}) {
    const int64_t step = kernels::clamp_to<int64_t>(image.size[dim], 1, stride[dim - 2]);
    image.size[dim] = kernels::ceil_div(image.size[dim], step);
    image.stride[dim] *= step;
  }
  return image;
}

KernelPath choose_conv1x1_path(const Conv1x1Inputs& inputs, const Device& device, KernelPath requested) {
  return choose_path("conv1x1", requested, {matrix_obstacle(device, inputs.x.dtype)}, device);
}

Explanation explain_conv1x1_launches(std::initializer_list<Launch> launches, const KernelId& product,
                                     const Device& device, KernelPath requested) {
  const kernels::GemmTiles tiles = tiles_of(product, device);
  Explanation explanation;
  explanation.path = product.path;
  std::copy_if(launches.begin(), launches.end(), std::back_inserter(explanation.launches),
               [](const Launch& launch) { return launch.workgroups > 0; });
  const int gathered = tiles.gathers(kernels::kLeft) + tiles.gathers(kernels::kRight);
  explanation.tiles = {{"rows", tiles.rows},
                       {"columns", tiles.columns},
                       {"depth", tiles.depth},
                       {"gathered_operands", gathered}};
  // A specialized kernel's stages vary with the launch.
  if (!product.is_specialized) explanation.tiles.emplace_back("stages", tiles.stages);
  explanation.passed_over =
      paths_passed_over(requested, product.path, {matrix_obstacle(device, product.dtype)});
  return explanation;
}

}  // namespace host
}  // namespace hipattn
