#include "torch/conv1x1/autograd.h"

#include <torch/csrc/autograd/custom_function.h>

#include "torch/common/arguments.h"
#include "torch/common/one_level.h"
#include "torch/common/saved_values.h"

namespace hipattn::ops {
namespace {

using at::Tensor;
using c10::IValue;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct Conv1x1 : torch::autograd::Function<Conv1x1> {
  static constexpr bool is_traceable = true;

  // As autograd numbers the inputs. The first two are saved in this order too.
  enum : uint8_t { kX, kWeight, kBias };

  static Tensor forward(AutogradContext* context, const Tensor& x, const Tensor& weight,
                        const std::optional<Tensor>& bias, const BoxedCall& call, OneLevel* level) {
    const c10::List<int64_t> stride = call.argument("stride").toIntList();
    IValue path = call.argument("path");
    level->run_below(call);
    save(context,
         {x, weight, stride.get(0), stride.get(stride.size() - 1), bias.has_value(), std::move(path)});
    return call.stack->back().toTensor();
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    static const c10::OperatorHandle op = find_op("hipattn::_conv1x1_backward");
    const bool needs_x = context->needs_input_grad(kX), needs_weight = context->needs_input_grad(kWeight);
    torch::jit::Stack saved = saved_in(context, Places().set(kX, !needs_weight).set(kWeight, !needs_x));
    IValue x, weight, path;
    int64_t row_stride = 1, column_stride = 1;
    bool has_bias = false;
    read_arguments(std::make_move_iterator(saved.data()), x, weight, row_stride, column_stride, has_bias,
                   path);
    const c10::List<bool> needed{needs_x, needs_weight, has_bias && context->needs_input_grad(kBias)};
    const torch::jit::Stack results =
        call_op(op, grads[0], std::move(x), std::move(weight), c10::List<int64_t>{row_stride, column_stride},
                needed, std::move(path));
    const auto gradient = [&](int input) { return needed.get(input) ? results[input].toTensor() : Tensor(); };
    return {gradient(kX), gradient(kWeight), gradient(kBias), Tensor(), Tensor()};
  }
};

}  // namespace

void differentiate_conv1x1(const BoxedCall& call) {
  OneLevel level(call);
  // Copies, since the call replaces its arguments.
  const Tensor x = call.argument("x").toTensor(), weight = call.argument("weight").toTensor();
  Tensor out = Conv1x1::apply(x, weight, call.argument("bias").toOptional<Tensor>(), call, &level);
  call.stack->back() = std::move(out);
}

}  // namespace hipattn::ops
