#include "torch/attention/gradients.h"

#include <ATen/FuncTorchTLS.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>
#include <memory>
#include <string>

#include "torch/attention/heads_first.h"
#include "torch/attention/passes.h"
#include "torch/common/saved_values.h"

namespace hipattn::ops {
namespace {

using at::Tensor;
using c10::IValue;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using torch::jit::Stack;

Tensor tensor_in(const IValue& value) { return value.isTensor() ? value.toTensor() : Tensor(); }

// torch.func calls an op's autograd kernel once for each level of `grad`, with that level's wrappers. So a
// function that is applied there serves one level, as the formulas of torch's own ops do. torch allows that
// of Python functions (see hipattn/_compat/autograd.py), but `apply` refuses in C++ while it can see a
// transform.
class OneLevel {
 public:
  explicit OneLevel(const BoxedCall& call) {
    for (const IValue& value : call.arguments()) {
      if (!value.isTensor() || !value.toTensor().key_set().has(c10::DispatchKey::FuncTorchGradWrapper))
        continue;
      is_transformed_ = true;
      value.toTensor().grad_fn();  // That of a changed view is made on demand, which may call ops.
    }
    if (is_transformed_) hidden_ = std::move(at::functorch::functorchTLSAccessor());
  }
  OneLevel(const OneLevel&) = delete;
  OneLevel& operator=(const OneLevel&) = delete;
  ~OneLevel() { reveal(); }

  // Runs the op from `forward`, where grad mode is off. The levels below have graphs of their own to record.
  void run_below(const BoxedCall& call) {
    reveal();
    const c10::AutoGradMode grad_mode(is_transformed_);
    call.run_below_autograd();
  }

 private:
  void reveal() {
    if (hidden_) at::functorch::functorchTLSAccessor() = std::move(hidden_);
  }

  bool is_transformed_ = false;
  std::unique_ptr<at::functorch::FuncTorchTLSBase> hidden_;
};

// The backward passes of torch's control flow run their functions again, and restore no generator.
void refuse_second_draw() {
  const auto node = torch::autograd::get_current_node();
  if (!node) return;
  const std::string name = node->name();
  if (name == "CondAutogradOpBackward" || name == "WhileLoopAutogradOpBackward" ||
      name == "MapAutogradOpBackward" || name == "AssociativeScanAutogradOpBackward") {
    refuse_derivative(
        "attention with dropout has no gradient inside torch's cond, while_loop, map or associative_scan, "
        "whose backward pass would draw another mask. Use Python's control flow, or a dropout_p of 0.");
  }
}

struct FlashAttn : torch::autograd::Function<FlashAttn> {
  static constexpr bool is_traceable = true;

  // Places among the op's arguments. The backward op begins with the same kInputs.
  enum : uint8_t { kQ, kK, kV, kMask, kSlopes = 6, kSinks, kSeed = 14, kInputs = 18, kForBackward, kPath };
  // Places among its results.
  enum : uint8_t { kOut, kLse, kResidual, kState, kRanOn };

  static constexpr size_t kForwardArguments = 8;

  // With `heads_first`, autograd sees q, k, v and out as [..., H, S, D], and the ops see them swapped.
  static variable_list forward(AutogradContext* context, const Tensor& q, const Tensor& k, const Tensor& v,
                               const OptionalTensor& /*mask*/, const OptionalTensor& /*sinks*/,
                               const BoxedCall& call, OneLevel* level, bool heads_first) {
    Stack kept{q, k, v};
    kept.insert(kept.end(), &call.argument(kMask), &call.argument(kInputs));
    IValue path = call.argument(kPath);
    // A graph that was traced where nothing required grad asks for less than backward needs.
    const bool gives_all = std::exchange(call.argument(kForBackward), true).toBool();
    if (heads_first) {
      // An output that autograd knew for a view made in here could not be changed in place.
      const at::AutoDispatchBelowADInplaceOrView below_autograd;
      call.op.callBoxed(call.stack);
      const Tensor made = call.result(kOut).toTensor(), out = swap_heads(made, false);
      // A selective checkpoint keeps `made`, and must notice a change to `out`.
      out.unsafeGetTensorImpl()->set_version_counter(made.unsafeGetTensorImpl()->version_counter());
      call.result(kOut) = out;
    } else {
      level->run_below(call);
    }

    kept.emplace_back(watch_output(context, call.result(kOut).toTensor()));
    for (const int place : {kResidual, kState, kRanOn}) {
      kept.push_back(gives_all ? call.result(place) : std::exchange(call.result(place), {}));
    }
    torch::jit::push(kept, std::move(path), heads_first);
    save(context, std::move(kept));
    context->set_materialize_grads(false);
    return {call.result(kOut).toTensor(), call.result(kLse).toTensor()};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    static const c10::OperatorHandle op = find_op("hipattn::_flash_attn_backward");
    Stack stack = saved_in(context, kInputs + 3);  // after out, its residual and the softmax's state
    const bool heads_first = torch::jit::pop(stack).toBool();
    IValue path = torch::jit::pop(stack);
    const Tensor out = stack[kInputs].toTensor();
    // An absent tensor has no edge, and so no number.
    const bool has_mask = stack[kMask].isTensor(), has_sinks = stack[kSinks].isTensor();
    const c10::List<bool> wanted{context->needs_input_grad(kQ),
                                 context->needs_input_grad(kK) || context->needs_input_grad(kV),
                                 has_mask && context->needs_input_grad(kMask),
                                 has_sinks && context->needs_input_grad(has_mask ? kMask + 1 : kMask)};

    stack.emplace_back(grads[kOut].defined() ? grads[kOut]
                                             : out.new_zeros({}).expand_symint(out.sym_sizes()));
    if (heads_first) {
      for (IValue* value : {&stack[kQ], &stack[kK], &stack[kV], &stack[kInputs], &stack.back()}) swap(*value);
    }
    if (!output_is_intact(context)) stack[kInputs] = IValue();
    stack.push_back(grads[kLse].defined() ? IValue(grads[kLse]) : IValue());
    for (const int operand : {kQ, kK, kV}) {
      stack.emplace_back(at::IntArrayRef(memory_order(stack[operand].toTensor())));
    }
    torch::jit::push(stack, wanted, std::move(path));
    op.callBoxed(stack);
    if (heads_first) {
      for (const int operand : {kQ, kK, kV}) swap(stack[operand]);
    }
    variable_list results(kForwardArguments);
    std::transform(stack.begin(), stack.end(), results.begin(), tensor_in);
    return results;
  }

  // Under `create_graph` the views are tracked, for a second derivative.
  static void swap(IValue& value) {
    if (tensor_in(value).defined()) value = swap_heads(value.toTensor(), c10::GradMode::is_enabled());
  }

  static variable_list run(const Tensor& q, const Tensor& k, const Tensor& v, const BoxedCall& call,
                           bool heads_first) {
    const Tensor slopes = tensor_in(call.argument(kSlopes));
    if (slopes.defined() && slopes.requires_grad()) {
      refuse_derivative(
          "alibi_slopes requires grad, but slopes have no gradient. Detach them, or learn an additive mask.");
    }
    if (tensor_in(call.argument(kSeed)).defined()) refuse_second_draw();
    OneLevel level(call);
    const auto optional = [&](int place) { return call.argument(place).toOptional<Tensor>(); };
    return apply(q, k, v, optional(kMask), optional(kSinks), call, &level, heads_first);
  }
};

struct Conv1x1 : torch::autograd::Function<Conv1x1> {
  static constexpr bool is_traceable = true;

  enum : uint8_t { kX, kWeight, kBias, kStride, kChannelsLast, kPath };

  static Tensor forward(AutogradContext* context, const Tensor& x, const Tensor& weight,
                        const OptionalTensor& bias, const BoxedCall& call, OneLevel* level) {
    const c10::List<int64_t> stride = call.argument(kStride).toIntList();
    IValue path = call.argument(kPath);
    level->run_below(call);
    save(context, {x, weight, call.result(1), stride.get(0), stride.get(stride.size() - 1), bias.has_value(),
                   std::move(path)});
    return call.result(0).toTensor();
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    static const c10::OperatorHandle op = find_op("hipattn::_conv1x1_backward");
    enum : uint8_t { kRanOn = kWeight + 1, kRowStep, kColumnStep, kHasBias, kSavedPath };
    const Stack saved = saved_in(
        context, kRanOn,
        Places().set(kX, !context->needs_input_grad(kWeight)).set(kWeight, !context->needs_input_grad(kX)));
    const c10::List<bool> needed{context->needs_input_grad(kX), context->needs_input_grad(kWeight),
                                 saved[kHasBias].toBool() && context->needs_input_grad(kBias)};
    const c10::List<int64_t> stride{saved[kRowStep].toInt(), saved[kColumnStep].toInt()};
    Stack stack{grads[0], saved[kX], saved[kWeight], saved[kRanOn], stride, needed, saved[kSavedPath]};
    op.callBoxed(stack);
    const auto gradient = [&](int input) { return needed.get(input) ? stack[input].toTensor() : Tensor(); };
    return {gradient(kX), gradient(kWeight), gradient(kBias), Tensor(), Tensor()};
  }
};

}  // namespace

void differentiate_attention(const BoxedCall& call) {
  const auto tensor = [&](int place) { return tensor_in(call.argument(place)); };
  variable_list results =
      FlashAttn::run(tensor(FlashAttn::kQ), tensor(FlashAttn::kK), tensor(FlashAttn::kV), call, false);
  for (const int place : {FlashAttn::kOut, FlashAttn::kLse}) call.result(place) = std::move(results[place]);
}

std::tuple<Tensor, Tensor> differentiate_heads_first(const Tensor& query, const Tensor& key,
                                                     const Tensor& value, const c10::OperatorHandle& op,
                                                     Stack& stack) {
  variable_list results = FlashAttn::run(query, key, value, BoxedCall{op, {}, &stack}, true);
  return {std::move(results[FlashAttn::kOut]), std::move(results[FlashAttn::kLse])};
}

void differentiate_conv1x1(const BoxedCall& call) {
  OneLevel level(call);
  Tensor out =
      Conv1x1::apply(tensor_in(call.argument(Conv1x1::kX)), tensor_in(call.argument(Conv1x1::kWeight)),
                     call.argument(Conv1x1::kBias).toOptional<Tensor>(), call, &level);
  call.result(0) = std::move(out);
}

}  // namespace hipattn::ops
