#include "torch/sparse/autograd.h"

// Two are private: nothing public says whether a backward pass is traced, or which gradients it was asked
// for.
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/graph_task.h>

#include "torch/attention/layout.h"
#include "torch/common/arguments.h"
#include "torch/common/one_level.h"
#include "torch/common/saved_values.h"

namespace hipattn::ops {
namespace {

using at::Tensor;
using c10::IValue;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// Whether, if `v` is a slice of `k`, it is that of the first columns.
bool starts_alike(const Tensor& k, const Tensor& v) {
  const c10::SymInt step = k.sym_stride(3);
  return is_known_true(step.sym_ne(0)) && is_known_true(step.sym_eq(v.sym_stride(3))) &&
         is_known_true(k.sym_storage_offset().sym_eq(v.sym_storage_offset()));
}

// Whether `values` is a slice that only adds its gradient to that of `keys`, with nothing to see it on the
// way.
bool is_unwatched_slice(const torch::autograd::Edge& values, const torch::autograd::Edge& keys) {
  if (!values.is_valid()) return false;
  auto& slice = *values.function;
  if (slice.name() != "SliceBackward0" || slice.next_edge(0) != keys) return false;
  const auto* tasks = torch::autograd::get_current_graph_task_exec_info();
  const bool is_asked_for = tasks == nullptr || (tasks->count(&slice) > 0 && tasks->at(&slice).captures_);
  // torch.compile's tracer hooks every node, to note stack traces, and lets no user's hook on one in.
  const bool is_traced =
      c10::impl::TorchDispatchModeTLS::get_mode(c10::impl::TorchDispatchModeKey::PROXY).has_value();
  return !is_asked_for && slice.tensor_pre_hooks().empty() && slice.retains_grad_hooks().empty() &&
         (is_traced || (slice.pre_hooks().empty() && slice.post_hooks().empty()));
}

struct SparseAttention : torch::autograd::Function<SparseAttention> {
  static constexpr bool is_traceable = true;

  // As autograd numbers the inputs.
  enum : uint8_t { kQ, kK, kV, kSinks };

  static variable_list forward(AutogradContext* context, const Tensor& q, const Tensor& k, const Tensor& v,
                               const std::optional<Tensor>& sinks, const BoxedCall& call, OneLevel* level) {
    // Copies, since the results replace the arguments.
    const auto copy_of = [&](const char* name) -> IValue { return call.argument(name); };
    const IValue indices = copy_of("indices"), scale = copy_of("scale"), path = copy_of("path"),
                 for_backward = copy_of("for_backward");
    level->run_below(call);
    const Tensor& out = call.result("out").toTensor();
    save(context, {q, k, v, indices, sinks, scale, watch_output(context, out), call.result("residual"),
                   call.result("state"), for_backward, path, k.is_same(v), starts_alike(k, v)});
    context->set_materialize_grads(false);
    return {out, call.result("lse").toTensor()};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    static const c10::OperatorHandle op = find_op("hipattn::_sparse_backward");
    torch::jit::Stack saved = saved_in(context);
    IValue q, k, v, indices, sinks, scale, residual, state, path;
    Tensor out;
    bool for_backward = false, are_same = false, start_alike = false;
    read_arguments(std::make_move_iterator(saved.data()), q, k, v, indices, sinks, scale, out, residual,
                   state, for_backward, path, are_same, start_alike);
    const auto needs = [&](int input) {
      return (input != kSinks || !sinks.isNone()) && context->needs_input_grad(input);
    };
    const c10::List<bool> needed{needs(kQ), needs(kK) || needs(kV), needs(kSinks)};
    const Tensor grad_out = grads[0].defined() ? grads[0] : out.new_zeros({}).expand_symint(out.sym_sizes());
    // A graph that was traced where nothing required grad keeps too little.
    const bool is_kept = for_backward && output_is_intact(context);
    const bool joins_keys = are_same || (start_alike && values_are_unwatched_slice(context));
    const torch::jit::Stack results =
        call_op(op, grad_out, grads[1].defined() ? IValue(grads[1]) : IValue(), q, k, v, indices, sinks,
                scale, is_kept ? IValue(out) : IValue(), residual, state, joins_keys, needed, path);
    const auto gradient = [&](int input) { return needs(input) ? results[input].toTensor() : Tensor(); };
    return {gradient(kQ),     gradient(kK), joins_keys ? Tensor() : gradient(kV),
            gradient(kSinks), Tensor(),     Tensor()};
  }

  static bool values_are_unwatched_slice(const AutogradContext* context) {
    // Compiled autograd runs `backward` outside its node.
    const auto running = torch::autograd::get_current_node();
    const auto* node = dynamic_cast<torch::autograd::CppNode<SparseAttention>*>(running.get());
    return node != nullptr && &node->ctx_ == context &&
           is_unwatched_slice(node->next_edge(kV), node->next_edge(kK));
  }
};

}  // namespace

void differentiate_sparse_attention(const BoxedCall& call) {
  OneLevel level(call);
  // Copies, since the call replaces its arguments.
  const Tensor q = call.argument("q").toTensor(), k = call.argument("k").toTensor(),
               v = call.argument("v").toTensor();
  variable_list results =
      SparseAttention::apply(q, k, v, call.argument("sinks").toOptional<Tensor>(), call, &level);
  call.result("out") = std::move(results[0]);
  call.result("lse") = std::move(results[1]);
}

}  // namespace hipattn::ops
