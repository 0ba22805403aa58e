// The patch's kernels in torch's dispatcher. They go in once, at import, and pass every call on to torch
// until a patch is enabled: the dispatcher's tables must not change while other threads call, and a graph or
// a checkpoint that is made before the patch must be known as such.
#include "torch/patch/module.h"

#include <ATen/ops/_native_multi_head_attention.h>
#include <ATen/ops/conv2d_native.h>
#include <ATen/ops/scaled_dot_product_attention_native.h>
#include <ATen/ops/softmax_native.h>
#include <c10/core/impl/PythonDispatcherTLS.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include <algorithm>
#include <mutex>
#include <string>
#include <vector>

#include "torch/common/dispatch.h"
#include "torch/patch/calls.h"

namespace hipattn::ops {
namespace {

namespace py = pybind11;
using at::Tensor;
using c10::DispatchKey;
using c10::SymIntArrayRef;
using torch::jit::Stack;

constexpr const char* kAttention = "scaled_dot_product_attention";
constexpr const char* kConvolution = "conv2d";
constexpr const char* kMultiHead = "multi_head_attention_forward";

// A function, the reason for leaving its calls or null, and how many there have been.
using Count = std::tuple<const char*, const char*, int64_t>;
std::mutex counts_mutex;
std::vector<Count> counts;

void count(Routing routing, const char* function, const char* why_left) {
  if ((routing & kUncounted) != 0 || !is_patched()) return;
  if (why_left == kNeedsWeights) function = kMultiHead;
  const std::lock_guard lock(counts_mutex);
  for (auto& [counted, reason, calls] : counts) {
    if (counted != function || reason != why_left) continue;
    ++calls;
    return;
  }
  counts.emplace_back(function, why_left, 1);
}

bool covers(Routing routing, const char* function) {
  return (routing & (function == kAttention ? kPatched | kAsFlash : kPatched)) != 0;
}

// Returns hipattn's result, or an undefined tensor.
template <class Take, class... Arguments>
Tensor offer(const char* function, Take take, const Arguments&... arguments) {
  const Routing routing = routing_of_call();
  if (!covers(routing, function)) {
    if (is_in_backward()) count(routing, function, "it repeats a call that was made without the patch");
    return {};
  }
  Outcome outcome = take(routing, arguments...);
  count(routing, function, outcome.why_left);
  return std::move(outcome.result);
}

Tensor attention(const Tensor& query, const Tensor& key, const Tensor& value, const OptionalTensor& mask,
                 double dropout_p, bool is_causal, std::optional<double> scale, bool enable_gqa) {
  Tensor out =
      offer(kAttention, take_attention, query, key, value, mask, dropout_p, is_causal, scale, enable_gqa);
  if (out.defined()) return out;
  return at::native::scaled_dot_product_attention(query, key, value, mask, dropout_p, is_causal, scale,
                                                  enable_gqa);
}

Tensor convolution(const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
                   SymIntArrayRef stride, SymIntArrayRef padding, SymIntArrayRef dilation,
                   c10::SymInt groups) {
  Tensor out = offer(kConvolution, take_convolution, input, weight, bias, stride, padding, dilation, groups);
  if (out.defined()) return out;
  return at::native::conv2d_symint(input, weight, bias, stride, padding, dilation, std::move(groups));
}

Tensor named_padding(const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
                     SymIntArrayRef stride, std::string_view padding, SymIntArrayRef dilation,
                     c10::SymInt groups) {
  Tensor out =
      offer(kConvolution, take_named_padding, input, weight, bias, stride, padding, dilation, groups);
  if (out.defined()) return out;
  return at::native::conv2d_padding_symint(input, weight, bias, stride, padding, dilation, std::move(groups));
}

std::tuple<Tensor, Tensor> multi_head(c10::DispatchKeySet keys, const Tensor& query, const Tensor& key,
                                      const Tensor& value, int64_t width, int64_t heads,
                                      const Tensor& in_weight, const Tensor& in_bias,
                                      const Tensor& out_weight, const Tensor& out_bias,
                                      const OptionalTensor& mask, bool need_weights, bool average_weights,
                                      std::optional<int64_t> mask_type) {
  Tensor out = offer(kAttention, take_multi_head, query, key, value, width, heads, in_weight, in_bias,
                     out_weight, out_bias, mask, need_weights, average_weights, mask_type);
  if (out.defined()) return {std::move(out), Tensor()};
  const FixedRouting decided(kUncounted);  // torch's kernel may call scaled_dot_product_attention
  return at::_ops::_native_multi_head_attention::redispatch(
      keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect), query, key,
      value, width, heads, in_weight, in_bias, out_weight, out_bias, mask, need_weights, average_weights,
      mask_type);
}

// Outside its fast path, nn.MultiheadAttention computes the weights in Python. Only its F.softmax shows that.
Tensor softmax(const Tensor& scores, int64_t dim, std::optional<at::ScalarType> type) {
  if (is_patched() && scores.dim() == 3 && PyGILState_GetThisThreadState() != nullptr) {
    const py::gil_scoped_acquire gil;
    py::object caller = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
    for (const char* name : {"f_back", "f_code", "co_name"}) {
      caller = caller ? py::getattr(caller, name, py::none()) : py::none();
    }
    if (caller.equal(py::str(kMultiHead))) count(kPatched, kMultiHead, kNeedsWeights);
  }
  return at::native::softmax(scores, dim, type);
}

template <class... Arguments, size_t... Place>
Outcome take_from(Outcome (*take)(Routing, Arguments...), Routing routing,
                  c10::ArrayRef<c10::IValue> arguments, std::index_sequence<Place...> /*places*/) {
  Stack values = arguments.vec();
  return take(routing,
              c10::impl::ivalue_to_arg<typename c10::impl::decay_if_not_tensor<Arguments>::type, false>::call(
                  values[Place])...);
}

template <class... Arguments>
Outcome take_from(Outcome (*take)(Routing, Arguments...), Routing routing,
                  c10::ArrayRef<c10::IValue> arguments) {
  return take_from(take, routing, arguments, std::index_sequence_for<Arguments...>());
}

// torch traces with its Python dispatcher, whose key comes before all others. Fixes the routing for the rest
// of a traced call, which hipattn/_compat/dynamo.py decides inside torch.compile.
template <auto kTake, const char* const& kFunction>
void traced(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  std::optional<FixedRouting> fixed;
  if (!has_fixed_routing()) {
    const py::gil_scoped_acquire gil;
    const py::object compiled =
        py::module_::import("hipattn._compat.dynamo").attr("routing_of_traced_call")();
    fixed.emplace(compiled.is_none() ? routing_of_call() : compiled.cast<Routing>());
  }
  // Export records any call whole, and so does every tracer if the op is no composite.
  const bool is_recorded = keys.has(DispatchKey::PreDispatch) ||
                           !op.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd);
  if (const Routing routing = routing_of_call(); is_recorded && covers(routing, kFunction)) {
    const BoxedCall call{op, keys, stack};
    if (Outcome outcome = take_from(kTake, routing, call.arguments()); outcome.result.defined()) {
      count(routing, kFunction, nullptr);
      torch::jit::drop(*stack, call.arguments().size());
      stack->emplace_back(std::move(outcome.result));
      if (op.schema().returns().size() == 2) stack->emplace_back(Tensor());  // no weights
      return;
    }
  }
  (*c10::impl::PythonDispatcherTLS::get_state())
      ->python_dispatcher(op, keys.remove(DispatchKey::PythonDispatcher), stack);
}

struct IgnoreWarnings final : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

// As the composite kernel, ours stands where torch's did: after autocast, modes and subclasses, and after any
// kernel that another library has for a device. If another library has taken this very place, it keeps it.
template <class Kernel>
void replace_composite(torch::Library& library, const char* name, const char* overload, Kernel kernel) {
  const c10::OperatorHandle op = c10::Dispatcher::singleton().findSchemaOrThrow(name, overload);
  if (op.dumpState().find("CompositeImplicitAutograd[alias] (inactive)") != std::string::npos) return;
  // torch warns of the first replaced kernel alone, and should still warn of another library's.
  IgnoreWarnings ignore;
  const c10::WarningUtils::WarningHandlerGuard ignoring(&ignore);
  const c10::WarningUtils::WarnAlways not_as_the_first;
  library.impl(c10::toString(op.operator_name()).c_str(), DispatchKey::CompositeImplicitAutograd, kernel);
}

template <auto kTake, const char* const& kFunction>
void watch_tracing(torch::Library& library, const char* name) {
  library.impl(name, DispatchKey::PythonDispatcher,
               torch::CppFunction::makeFromBoxedFunction<traced<kTake, kFunction>>());
}

void register_kernels() {
  static torch::Library library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
  replace_composite(library, "aten::scaled_dot_product_attention", "", TORCH_FN(attention));
  replace_composite(library, "aten::conv2d", "", TORCH_FN(convolution));
  replace_composite(library, "aten::conv2d", "padding", TORCH_FN(named_padding));
  replace_composite(library, "aten::softmax", "int", TORCH_FN(softmax));
  // This one has a kernel for each device. Every call passes the key BackendSelect on its way there.
  library.impl("_native_multi_head_attention", DispatchKey::BackendSelect, TORCH_FN(multi_head));

  watch_tracing<take_attention, kAttention>(library, "scaled_dot_product_attention");
  watch_tracing<take_convolution, kConvolution>(library, "conv2d");
  watch_tracing<take_named_padding, kConvolution>(library, "conv2d.padding");
  watch_tracing<take_multi_head, kAttention>(library, "_native_multi_head_attention");
  watch_tracing<take_encoder_layer, kAttention>(library, "_transformer_encoder_layer_fwd");
}

}  // namespace

bool stands_for_plain_tensor(const Tensor& tensor) {
  if (!tensor.key_set().has(DispatchKey::Python)) return false;
  const py::gil_scoped_acquire gil;
  const std::string_view type = Py_TYPE(py::cast(tensor).ptr())->tp_name;
  return type == "FakeTensor" || type == "FunctionalTensor";
}

void define_patch(py::module_& module) {
  module.attr("PATCHED") = kPatched;
  module.attr("AS_FLASH") = kAsFlash;
  module.attr("EMULATING") = kEmulating;
  module.attr("UNCOUNTED") = kUncounted;
  module.def("switch_routing", &switch_routing);
  module.def("exchange_fixed_routing", &exchange_fixed_routing);
  module.def("routing_of_compiled_call", &routing_of_compiled_call);
  module.def("take_call_counts", [] {
    const std::lock_guard lock(counts_mutex);
    return std::exchange(counts, {});
  });
  begin_history();
  register_kernels();
}

}  // namespace hipattn::ops
