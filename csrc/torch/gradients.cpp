#include "torch/gradients.h"

#include <torch/csrc/autograd/custom_function.h>

#include <string>

#include "host/plan_basis.h"
#include "torch/attention_passes.h"
#include "torch/heads_first.h"

namespace hipattn::ops {
namespace {

using at::Tensor;
using c10::IValue;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using torch::jit::Stack;

Tensor tensor_in(const IValue& value) { return value.isTensor() ? value.toTensor() : Tensor(); }

// Compiled autograd knows a graph by the hashes of what was saved. A tuple's is weak: the windows (1, 1) and
// (2, 64) share one, as do None and 0. A string's is not.
std::string spelt_out(const Stack& values) {
  std::string text;
  for (const IValue& value : values) {
    if (value.isString()) {
      text += value.toStringRef();
    } else if (value.isDouble()) {
      text += std::to_string(host::word_of(value.toDouble()));
    } else if (!value.isNone()) {
      text += std::to_string(value.isBool() ? int64_t{value.toBool()} : value.toInt());
    }
    text += ',';
  }
  return text;
}

// Tensors go where hooks and version checks see them. Compiled autograd hashes the rest, so it holds no list.
void save(AutogradContext* context, Stack values) {
  variable_list tensors;
  tensors.reserve(values.size());
  for (IValue& value : values) {
    tensors.push_back(value.isTensor() ? std::exchange(value, {}).toTensor() : Tensor());
  }
  context->save_for_backward(std::move(tensors));
  context->saved_data["spelling"] = spelt_out(values);
  context->saved_data["values"] = c10::ivalue::Tuple::create(std::move(values));
}

Stack saved_in(AutogradContext* context) {
  Stack values = context->saved_data["values"].toTupleRef().elements().vec();
  variable_list tensors = context->get_saved_variables();
  for (size_t place = 0; place < values.size(); ++place) {
    if (tensors[place].defined()) values[place] = std::move(tensors[place]);
  }
  return values;
}

struct FlashAttn : torch::autograd::Function<FlashAttn> {
  static constexpr bool is_traceable = true;

  // Places among the op's arguments. The backward op begins with the same kInputs.
  enum : uint8_t { kQ, kK, kV, kMask, kSlopes = 6, kSinks, kBlockTable = 17, kInputs, kForBackward, kPath };
  // Places among its results.
  enum : uint8_t { kOut, kLse, kResidual, kState, kRanOn };

  // With `heads_first`, autograd sees q, k, v and out as [..., H, S, D], and the ops see them swapped.
  static variable_list forward(AutogradContext* context, const Tensor& q, const Tensor& k, const Tensor& v,
                               const OptionalTensor& /*mask*/, const OptionalTensor& /*sinks*/,
                               const BoxedCall& call, bool heads_first) {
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
      call.run_below_autograd();
    }

    kept.push_back(call.result(kOut));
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
    Stack stack = saved_in(context);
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
    stack.push_back(grads[kLse].defined() ? IValue(grads[kLse]) : IValue());
    for (const int operand : {kQ, kK, kV}) {
      stack.emplace_back(at::IntArrayRef(memory_order(stack[operand].toTensor())));
    }
    torch::jit::push(stack, wanted, std::move(path));
    op.callBoxed(stack);
    if (heads_first) {
      for (const int operand : {kQ, kK, kV}) swap(stack[operand]);
    }
    return {tensor_in(stack[0]),
            tensor_in(stack[1]),
            tensor_in(stack[2]),
            tensor_in(stack[3]),
            tensor_in(stack[4]),
            Tensor(),
            Tensor()};
  }

  // Under `create_graph` the views are tracked, so that a second derivative meets its refusal.
  static void swap(IValue& value) {
    if (tensor_in(value).defined()) value = swap_heads(value.toTensor(), c10::GradMode::is_enabled());
  }

  static variable_list run(const Tensor& q, const Tensor& k, const Tensor& v, const BoxedCall& call,
                           bool heads_first) {
    const Tensor slopes = tensor_in(call.argument(kSlopes));
    TORCH_CHECK_NOT_IMPLEMENTED(
        !slopes.defined() || !slopes.requires_grad(),
        "alibi_slopes requires grad, but slopes have no gradient. Detach them, or learn an additive mask.");
    TORCH_CHECK_NOT_IMPLEMENTED(
        call.argument(kBlockTable).isNone(),
        "an input requires grad, but attention with a block_table has no backward pass");
    const auto optional = [&](int place) { return call.argument(place).toOptional<Tensor>(); };
    return apply(q, k, v, optional(kMask), optional(kSinks), call, heads_first);
  }
};

struct Conv1x1 : torch::autograd::Function<Conv1x1> {
  static constexpr bool is_traceable = true;

  enum : uint8_t { kX, kWeight, kBias, kStride, kChannelsLast, kPath };

  static Tensor forward(AutogradContext* context, const Tensor& x, const Tensor& weight,
                        const OptionalTensor& bias, const BoxedCall& call) {
    const c10::List<int64_t> stride = call.argument(kStride).toIntList();
    IValue path = call.argument(kPath);
    call.run_below_autograd();
    save(context, {x, weight, call.result(1), stride.get(0), stride.get(stride.size() - 1), bias.has_value(),
                   std::move(path)});
    return call.result(0).toTensor();
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    static const c10::OperatorHandle op = find_op("hipattn::_conv1x1_backward");
    enum : uint8_t { kRanOn = kWeight + 1, kRowStep, kColumnStep, kHasBias, kSavedPath };
    const Stack saved = saved_in(context);
    const c10::List<bool> needed{context->needs_input_grad(kX), context->needs_input_grad(kWeight),
                                 saved[kHasBias].toBool() && context->needs_input_grad(kBias)};
    const c10::List<int64_t> stride{saved[kRowStep].toInt(), saved[kColumnStep].toInt()};
    Stack stack{grads[0], saved[kX], saved[kWeight], saved[kRanOn], stride, needed, saved[kSavedPath]};
    op.callBoxed(stack);
    const auto gradient = [&](int input) { return needed.get(input) ? stack[input].toTensor() : Tensor(); };
    return {gradient(kX), gradient(kWeight), gradient(kBias), Tensor()};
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
  Tensor out =
      Conv1x1::apply(tensor_in(call.argument(Conv1x1::kX)), tensor_in(call.argument(Conv1x1::kWeight)),
                     call.argument(Conv1x1::kBias).toOptional<Tensor>(), call);
  call.result(0) = std::move(out);
}

}  // namespace hipattn::ops
