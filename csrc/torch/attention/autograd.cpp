#include "torch/attention/autograd.h"

#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>
#include <string>

#include "torch/attention/layout.h"
#include "torch/attention/options.h"
#include "torch/common/one_level.h"
#include "torch/common/saved_values.h"

namespace hipattn::ops {
namespace {

using at::Tensor;
using c10::IValue;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using torch::jit::Stack;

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
  static constexpr size_t kForwardArguments = 9;

  // With `heads_first`, autograd sees q, k, v and out as [..., H, S, D], and the ops see them swapped.
  static variable_list forward(AutogradContext* context, const Tensor& /*q*/, const Tensor& /*k*/,
                               const Tensor& /*v*/, const OptionalTensor& /*mask*/,
                               const OptionalTensor& /*sinks*/, const AttentionArguments& inputs,
                               const BoxedCall& call, OneLevel* level, bool heads_first) {
    IValue path = call.argument("path");
    // A graph that was traced where nothing required grad asks for less than backward needs.
    const bool gives_all = std::exchange(call.argument("for_backward"), true).toBool();
    if (heads_first) {
      // An output that autograd knew for a view made in here could not be changed in place.
      const at::AutoDispatchBelowADInplaceOrView below_autograd;
      call.op.callBoxed(call.stack);
      const Tensor made = call.result("out").toTensor(), out = swap_heads(made, false);
      // A selective checkpoint keeps `made`, and must notice a change to `out`. Only the TensorImpl can share
      // a version without being a view.
      out.unsafeGetTensorImpl()->set_version_counter(made.unsafeGetTensorImpl()->version_counter());
      call.result("out") = out;
    } else {
      level->run_below(call);
    }

    const auto kept = [&](const char* name) {
      return gives_all ? call.result(name) : std::exchange(call.result(name), {});
    };
    const Tensor& out = call.result("out").toTensor();
    save(context, stack_of(inputs, watch_output(context, out), kept("out_residual"), kept("softmax_state"),
                           std::move(path), heads_first));
    context->set_materialize_grads(false);
    return {out, call.result("lse").toTensor()};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    static const c10::OperatorHandle op = find_op("hipattn::_flash_attn_backward");
    AttentionArguments inputs;
    Tensor out;
    IValue out_residual, softmax_state, path;
    bool heads_first = false;
    Stack saved = saved_in(context);
    read_arguments(std::make_move_iterator(saved.data()), inputs, out, out_residual, softmax_state, path,
                   heads_first);
    // autograd numbers the tensors that `forward` was given, and skips an absent one.
    const auto needs = [&](size_t edge) { return context->needs_input_grad(edge); };
    const c10::List<bool> wanted{needs(0), needs(1) || needs(2), inputs.mask && needs(3),
                                 inputs.sinks && needs(inputs.mask ? 4 : 3)};

    Tensor grad_out = grads[0].defined() ? grads[0] : out.new_zeros({}).expand_symint(out.sym_sizes());
    const OptionalTensor grad_lse = grads[1].defined() ? OptionalTensor(grads[1]) : std::nullopt;
    // Under `create_graph` the views are tracked, for a second derivative.
    const auto swap = [&](std::initializer_list<Tensor*> tensors) {
      for (Tensor* tensor : tensors) {
        if (heads_first && tensor->defined()) *tensor = swap_heads(*tensor, c10::GradMode::is_enabled());
      }
    };
    swap({&inputs.q, &inputs.k, &inputs.v, &out, &grad_out});
    const at::DimVector q_order = memory_order(inputs.q), k_order = memory_order(inputs.k),
                        v_order = memory_order(inputs.v);
    const Stack gradients =
        call_op(op, std::move(inputs), output_is_intact(context) ? IValue(std::move(out)) : IValue(),
                std::move(out_residual), std::move(softmax_state), std::move(grad_out), grad_lse,
                at::IntArrayRef(q_order), at::IntArrayRef(k_order), at::IntArrayRef(v_order), wanted,
                std::move(path));
    variable_list results(kForwardArguments);
    std::transform(gradients.begin(), gradients.end(), results.begin(),
                   [](const IValue& value) { return value.isTensor() ? value.toTensor() : Tensor(); });
    swap({&results.at(0), &results.at(1), &results.at(2)});
    return results;
  }
};

}  // namespace

std::tuple<Tensor, Tensor> differentiate_attention(const BoxedCall& call, at::TensorList heads_first) {
  AttentionArguments inputs;
  read_arguments(call.arguments().begin(), inputs);
  if (!heads_first.empty())
    std::tie(inputs.q, inputs.k, inputs.v) = std::tie(heads_first[0], heads_first[1], heads_first[2]);
  if (inputs.alibi_slopes && inputs.alibi_slopes->requires_grad()) {
    refuse_derivative(
        "alibi_slopes requires grad, but slopes have no gradient. Detach them, or learn an additive mask.");
  }
  if (inputs.dropout_seed) refuse_second_draw();
  OneLevel level(call);
  variable_list results = FlashAttn::apply(inputs.q, inputs.k, inputs.v, inputs.mask, inputs.sinks, inputs,
                                           call, &level, !heads_first.empty());
  return {std::move(results[0]), std::move(results[1])};
}

}  // namespace hipattn::ops
