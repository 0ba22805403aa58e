#include "host/conv1x1/inputs.h"

#include "host/conv1x1/checks.h"

namespace hipattn {

std::array<int64_t, 4> conv1x1_output_size(const Conv1x1Inputs& inputs) {
  return host::checked_output_size(inputs, std::nullopt);
}

namespace host {

std::array<int64_t, 4> checked_output_size(const Conv1x1Inputs& inputs,
                                           const std::optional<TensorView<1>>& bias) {
  check_conv1x1_tensors(CppApi::operand("x", inputs.x), CppApi::operand("weight", inputs.weight),
                        CppApi::operand("bias", bias));
  std::array<int64_t, 4> size =
      visited_pixels(inputs.x, checked_conv1x1_stride({inputs.stride[0], inputs.stride[1]})).size;
  size[1] = inputs.weight.size[0];
  return size;
}

TensorView<4> visited_pixels(TensorView<4> image, const std::array<int64_t, 2>& stride) {
  for (const int dim : {2, 3}) {
    const int64_t step = kernels::clamp_to<int64_t>(image.size[dim], 1, stride[dim - 2]);
    image.size[dim] = kernels::ceil_div(image.size[dim], step);
    image.stride[dim] *= step;
  }
  return image;
}

Explanation explain_conv1x1_launches(std::initializer_list<Launch> launches, const Gemm& gemm,
                                     const KernelId& product, const Device& device, KernelPath requested) {
  const kernels::GemmTiles tiles = tiles_of(product, device);
  Explanation explanation =
      explain_plan(requested, product.path, {matrix_obstacle(device, product.dtype)}, 0, launches);
  const int gathered = tiles.gathers(kernels::kLeft) + tiles.gathers(kernels::kRight);
  explanation.tiles = {{"rows", tiles.rows},
                       {"columns", tiles.columns},
                       {"depth", tiles.depth},
                       {"gathered_operands", gathered}};
  // A specialized kernel's stages vary with the launch.
  if (!product.is_specialized) explanation.tiles.emplace_back("stages", tiles.stages);
  needs_of(gemm, device, product.path).explain(explanation, {kPipelinedGemm, kGeneralGemm});
  return explanation;
}

}  // namespace host
}  // namespace hipattn
