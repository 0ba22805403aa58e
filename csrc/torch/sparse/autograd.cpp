#include "torch/sparse/autograd.h"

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
                   call.result("state"), for_backward, path});
    context->set_materialize_grads(false);
    return {out, call.result("lse").toTensor()};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    static const c10::OperatorHandle op = find_op("hipattn::_sparse_backward");
    torch::jit::Stack saved = saved_in(context);
    IValue q, k, v, indices, sinks, scale, residual, state, path;
    Tensor out;
    bool for_backward = false;
    read_arguments(std::make_move_iterator(saved.data()), q, k, v, indices, sinks, scale, out, residual,
                   state, for_backward, path);
    const auto needs = [&](int input) {
      return (input != kSinks || !sinks.isNone()) && context->needs_input_grad(input);
    };
    const c10::List<bool> needed{needs(kQ), needs(kK) || needs(kV), needs(kSinks)};
    const Tensor grad_out = grads[0].defined() ? grads[0] : out.new_zeros({}).expand_symint(out.sym_sizes());
    // A graph that was traced where nothing required grad keeps too little.
    const bool is_kept = for_backward && output_is_intact(context);
    const torch::jit::Stack results =
        call_op(op, grad_out, grads[1].defined() ? IValue(grads[1]) : IValue(), q, k, v, indices, sinks,
                scale, is_kept ? IValue(out) : IValue(), residual, state, needed, path);
    const auto gradient = [&](int input) { return needs(input) ? results[input].toTensor() : Tensor(); };
    return {gradient(kQ), gradient(kK), gradient(kV), gradient(kSinks), Tensor(), Tensor()};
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
