// torch.ops.hipattn.conv1x1, and the private ops for it and its gradients.
#include "hipattn/conv1x1.h"

#include <tuple>

#include "host/conv1x1/checks.h"
#include "torch/common/call.h"
#include "torch/common/dispatch.h"
#include "torch/conv1x1/autograd.h"

namespace hipattn::ops {
namespace {

using at::Tensor;

TensorView<2> weight_view(const Call& call, const char* name, const Tensor& weight) {
  host::check_conv1x1_weight(TorchApi{name, weight}.operand(name, weight));
  if (weight.dim() == 2) return call.view<2>(name, weight);
  const TensorView<4> view = call.view<4>(name, weight);
  return {view.data, view.dtype, {view.size[0], view.size[1]}, {view.stride[0], view.stride[1]}};
}

Conv1x1Inputs inputs_of(const Call& call, const Tensor& x, const Tensor& weight, at::IntArrayRef stride) {
  return {call.view<4>("x", x), weight_view(call, "weight", weight),
          host::checked_conv1x1_stride({stride.data(), stride.size()})};
}

// Channels-last or contiguous: as x's channels are, unless `channels_last` says.
Tensor image_like(const Call& call, const Tensor& x, const std::array<int64_t, 4>& size,
                  std::optional<bool> channels_last = std::nullopt) {
  if (!channels_last.value_or(x.stride(1) == 1 && x.size(1) > 1)) return call.output(size, x.scalar_type());
  const int64_t pixel = std::max<int64_t>(size[1], 1);
  const int64_t row = pixel * std::max<int64_t>(size[3], 1);
  return call.output(size, {row * std::max<int64_t>(size[2], 1), 1, row, pixel}, x.scalar_type());
}

Tensor conv1x1_kernel(const Tensor& x, const Tensor& weight, const OptionalTensor& bias,
                      at::IntArrayRef stride, std::optional<bool> channels_last, std::string_view path) {
  const Call call("conv1x1", "x", x);
  Conv1x1Params params{inputs_of(call, x, weight, stride), call.view<1>("bias", bias), {}};
  Tensor out = image_like(call, x, conv1x1_output_size(params), channels_last);
  params.out = call.view<4>("out", out);
  call.run(params, path_named(path), plan_conv1x1, explain_conv1x1, launch_conv1x1);
  return out;
}

// A gradient that is not `needed` comes back with no elements.
std::tuple<Tensor, Tensor, Tensor> conv1x1_backward_kernel(const Tensor& grad_out, const Tensor& x,
                                                           const Tensor& weight, at::IntArrayRef stride,
                                                           std::array<bool, 3> needed,
                                                           std::string_view path) {
  const Call call("conv1x1_backward", "x", x);
  Conv1x1BackwardParams params{
      inputs_of(call, x, weight, stride), call.view<4>("grad_out", grad_out), {}, {}, {}};
  const at::ScalarType type = x.scalar_type();
  Tensor grad_x = needed[0] ? image_like(call, x, params.x.size) : call.output({0}, type);
  Tensor grad_weight = needed[1] ? call.output(weight.sizes(), type) : call.output({0}, type);
  Tensor grad_bias = call.output({needed[2] ? weight.size(0) : 0}, type);
  if (needed[0]) params.grad_x = call.view<4>("grad_x", grad_x);
  if (needed[1]) params.grad_weight = weight_view(call, "grad_weight", grad_weight);
  if (needed[2]) params.grad_bias = call.view<1>("grad_bias", grad_bias);
  call.run(params, path_named(path), plan_conv1x1_backward, explain_conv1x1_backward,
           launch_conv1x1_backward);
  return {std::move(grad_x), std::move(grad_weight), std::move(grad_bias)};
}

// `channels_last` serves hipattn.patch, whose callers may rely on the layout that F.conv2d gives its output.
Tensor conv1x1(const Tensor& x, const Tensor& weight, const OptionalTensor& bias, at::IntArrayRef stride,
               std::optional<bool> channels_last, OptionalPath path) {
  const TorchApi api{"x", x};
  const host::Operand<TorchApi> image = api.operand("x", x);
  host::check_conv1x1_tensors(image, api.operand("weight", weight), api.operand("bias", bias));
  const std::array<int64_t, 2> steps = host::checked_conv1x1_stride({stride.data(), stride.size()});

  static const auto op = find_op<decltype(conv1x1_kernel)>("hipattn::_conv1x1");
  const Tensor batch = x.dim() == 3 ? x.unsqueeze(0) : x;
  const Tensor out = op.call(batch, weight, bias, steps, channels_last, resolve_path(path));
  return x.dim() == 3 ? out.squeeze(0) : out;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(hipattn, library) {
  define_op(library,
            "conv1x1(Tensor x, Tensor weight, Tensor? bias=None, int[2] stride=[1, 1], *, "
            "bool? _channels_last=None, str? _path=None) -> Tensor");
  library.impl("conv1x1", c10::DispatchKey::CompositeImplicitAutograd, TORCH_FN(conv1x1));
  register_autocast(library, "conv1x1", 3);

  define_op(library,
            "_conv1x1(Tensor x, Tensor weight, Tensor? bias, int[2] stride, bool? channels_last, str path) "
            "-> Tensor");
  library.impl("_conv1x1", c10::DispatchKey::CUDA, TORCH_FN(conv1x1_kernel));
  register_autograd(library, "_conv1x1", differentiate_conv1x1);

  define_op(library,
            "_conv1x1_backward(Tensor grad_out, Tensor x, Tensor weight, int[2] stride, "
            "bool[3] needed, str path) -> (Tensor grad_x, Tensor grad_weight, Tensor grad_bias)");
  library.impl("_conv1x1_backward", c10::DispatchKey::CUDA, TORCH_FN(conv1x1_backward_kernel));
  register_autograd_shortcut(library, "_conv1x1_backward");
}

}  // namespace hipattn::ops
