// The patch's kernels in torch's dispatcher. They go in once, at import, and pass every call on to torch
// until a patch is enabled. They can't wait for that: a graph that is compiled before the patch needs its
// guard, and a checkpoint that starts before the patch must be recomputed without it.
#include "torch/patch/module.h"

#include <ATen/ops/_native_multi_head_attention.h>
#include <ATen/ops/conv2d_native.h>
#include <ATen/ops/scaled_dot_product_attention_native.h>
#include <ATen/ops/softmax_native.h>
#include <c10/core/impl/PythonDispatcherTLS.h>
#include <c10/util/ScopeExit.h>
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
template <class Try, class... Arguments>
Tensor offer(const char* function, Try attempt, const Arguments&... arguments) {
  const Routing routing = routing_of_call();
  if (!covers(routing, function)) {
    if (is_in_backward()) count(routing, function, "it repeats a call that was made without the patch");
    return {};
  }
  Outcome outcome = attempt(routing, arguments...);
  count(routing, function, outcome.why_left);
  return std::move(outcome.result);
}

// The kernel for aten::_native_multi_head_attention, whose arguments are those of `try_multi_head`.
template <class... Arguments>
auto multi_head_kernel(Outcome (* /*signature*/)(Routing, Arguments...)) {
  return [](c10::DispatchKeySet keys, Arguments... arguments) -> std::tuple<Tensor, Tensor> {
    if (Tensor out = offer(kAttention, try_multi_head, arguments...); out.defined()) return {out, Tensor()};
    const auto restore = c10::make_scope_exit([before = fixed_routing()] { fixed_routing() = before; });
    fixed_routing() = kUncounted;  // torch's kernel may call scaled_dot_product_attention
    return at::_ops::_native_multi_head_attention::redispatch(
        keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect),
        arguments...);
  };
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

template <class... Arguments, size_t... Index>
Outcome try_boxed(Outcome (*attempt)(Routing, Arguments...), Routing routing,
                  c10::ArrayRef<c10::IValue> arguments, std::index_sequence<Index...> /*indices*/) {
  Stack values = arguments.vec();
  return attempt(
      routing,
      c10::impl::ivalue_to_arg<typename c10::impl::decay_if_not_tensor<Arguments>::type, false>::call(
          values[Index])...);
}

template <class... Arguments>
Outcome try_boxed(Outcome (*attempt)(Routing, Arguments...), Routing routing,
                  c10::ArrayRef<c10::IValue> arguments) {
  return try_boxed(attempt, routing, arguments, std::index_sequence_for<Arguments...>());
}

// torch traces with its Python dispatcher, whose key comes before all others. Fixes the routing for the rest
// of a traced call, which hipattn/_integrations/patch/tracing.py decides inside torch.compile.
template <auto kTry, const char* const& kFunction>
void traced(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  const auto restore = c10::make_scope_exit([before = fixed_routing()] { fixed_routing() = before; });
  if (!fixed_routing()) {
    const py::gil_scoped_acquire gil;
    const py::object compiled =
        py::module_::import("hipattn._integrations.patch.tracing").attr("routing_of_traced_call")();
    fixed_routing() = compiled.is_none() ? routing_of_call() : compiled.cast<Routing>();
  }
  // Export records any call whole, and so does every tracer if the op is no composite.
  const bool is_recorded = keys.has(DispatchKey::PreDispatch) ||
                           !op.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd);
  if (const Routing routing = routing_of_call(); is_recorded && covers(routing, kFunction)) {
    const BoxedCall call{op, keys, stack};
    if (Outcome outcome = try_boxed(kTry, routing, call.arguments()); outcome.result.defined()) {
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

torch::Library& aten() {
  static torch::Library library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
  return library;
}

// As the composite kernel, ours stands where torch's did: after autocast, modes and subclasses, and after any
// kernel that another library has for a device. If another library has taken this very place, it keeps it.
template <class Kernel>
void replace_composite(const char* name, Kernel kernel) {
  const auto op = c10::Dispatcher::singleton().findOp(torch::jit::parseName(name));
  if (!op || op->dumpState().find("CompositeImplicitAutograd[alias] (inactive)") != std::string::npos) return;
  // torch warns of the first replaced kernel alone, and should still warn of another library's.
  IgnoreWarnings ignore;
  const c10::WarningUtils::WarningHandlerGuard ignoring(&ignore);
  const c10::WarningUtils::WarnAlways not_as_the_first;
  aten().impl(name, DispatchKey::CompositeImplicitAutograd, kernel);
}

template <auto kTry, const char* const& kFunction>
void watch_tracing(const char* name) {
  aten().impl(name, DispatchKey::PythonDispatcher,
              torch::CppFunction::makeFromBoxedFunction<traced<kTry, kFunction>>());
}

// Offers each call of the composite op `name` to `kTry`, and runs torch's `kernel` for those that it leaves.
template <auto kTry, const char* const& kFunction, class... Arguments>
void intercept(const char* name, Tensor (*kernel)(Arguments...)) {
  static const auto torch_kernel = kernel;
  replace_composite(name, [](Arguments... arguments) {
    Tensor out = offer(kFunction, kTry, arguments...);
    return out.defined() ? out : torch_kernel(std::forward<Arguments>(arguments)...);
  });
  watch_tracing<kTry, kFunction>(name);
}

void register_kernels() {
  intercept<try_attention, kAttention>("aten::scaled_dot_product_attention",
                                       at::native::scaled_dot_product_attention);
  intercept<try_convolution, kConvolution>("aten::conv2d", at::native::conv2d_symint);
  intercept<try_named_padding, kConvolution>("aten::conv2d.padding", at::native::conv2d_padding_symint);
  // This one has a kernel for each device. Every call passes the key BackendSelect on its way there.
  aten().impl("_native_multi_head_attention", DispatchKey::BackendSelect, multi_head_kernel(try_multi_head));
  watch_tracing<try_multi_head, kAttention>("_native_multi_head_attention");
  watch_tracing<try_encoder_layer, kAttention>("_transformer_encoder_layer_fwd");
}

// Only a patch's report needs to see softmax, so its kernel waits for the first patch.
void switch_patch(Routing routing) {
  static std::once_flag once;
  if ((routing & kPatched) != 0) {
    std::call_once(once, [] { replace_composite("aten::softmax.int", TORCH_FN(softmax)); });
  }
  switch_routing(routing);
}

}  // namespace

bool is_tracing_tensor(const Tensor& tensor) {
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
  module.def("switch_routing", &switch_patch);
  module.def("exchange_fixed_routing",
             [](std::optional<Routing> routing) { return std::exchange(fixed_routing(), routing); });
  module.def("routing_of_compiled_call", &routing_of_compiled_call);
  module.def("take_call_counts", [] {
    const std::lock_guard lock(counts_mutex);
    return std::exchange(counts, {});
  });
  begin_history();
  register_kernels();
}

}  // namespace hipattn::ops
