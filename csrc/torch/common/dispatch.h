// How an op meets torch's dispatcher. Each op is a pair:
//
//   public op    A C++ composite. It checks its arguments, for every device and for fake tensors, and calls
//                the private op. Its last argument is the keyword `str? _path=None`, which `kernel_path`
//                sets.
//   private op   Its last argument is `str path`. Its C++ kernel has the key CUDA, and also serves the
//                emulator. Its CPU and fake implementations are in Python: see
//                hipattn/_ops/common/registration.py.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <functional>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>

#include "torch/common/thread_state.h"

// From ATen/autocast_mode.h, which includes all of ATen and would double a file's compile time.
namespace at::autocast {
TORCH_API bool is_autocast_enabled(DeviceType device_type);
TORCH_API ScalarType get_autocast_dtype(DeviceType device_type);
TORCH_API Tensor cached_cast(ScalarType to_type, const Tensor& arg, DeviceType device_type);
}  // namespace at::autocast

namespace hipattn::ops {

using OptionalPath = std::optional<std::string_view>;

// What a public op hands to its private op.
inline std::string_view resolve_path(OptionalPath path) {
  return name_of(path ? path_named(*path) : thread_state().path);
}

// Defines an op that torch.compile can take, and whose inputs inductor must not lay out afresh.
inline void define_op(torch::Library& library, const std::string& schema) {
  library.def(schema.c_str(), {at::Tag::needs_fixed_stride_order, at::Tag::pt2_compliant_tag});
}

// A handle for calling the op `name`, such as "hipattn::_flash_attn", through the dispatcher.
inline c10::OperatorHandle find_op(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
}

template <class Kernel>
c10::TypedOperatorHandle<Kernel> find_op(const char* name) {
  return find_op(name).typed<Kernel>();
}

// A call whose arguments end the dispatcher's stack. Running it puts its results in their place.
struct BoxedCall {
  const c10::OperatorHandle& op;
  c10::DispatchKeySet keys;
  torch::jit::Stack* stack;

  c10::ArrayRef<c10::IValue> arguments() const {
    return torch::jit::last(*stack, op.schema().arguments().size());
  }
  c10::IValue& argument(std::string_view name) const { return named(name, op.schema().arguments()); }
  c10::IValue& result(std::string_view name) const { return named(name, op.schema().returns()); }
  void run_below_autograd() const;

 private:
  c10::IValue& named(std::string_view name, const std::vector<c10::Argument>& list) const;
};

// Raises Python's NotImplementedError.
void refuse_derivative(const char* message);

// Whether autograd alone could observe a call on `tensor`, and has no tangent to carry: there is no mode,
// subclass, tracer or transform.
bool is_plain(const at::Tensor& tensor);

// Whether the dispatcher would hand these to an autograd function as they are. Modes and tracers don't count:
// a checkpoint's two passes may run under different ones, and must save the same tensors.
bool goes_straight_to_autograd(std::initializer_list<std::optional<at::Tensor>> tensors);

using BoxedFunction = std::function<void(const BoxedCall&)>;
void register_boxed(torch::Library& library, const char* op, c10::DispatchKey key, BoxedFunction function);

// Under autocast, `cast` converts the public op's arguments in place.
using AutocastRule = std::function<void(const BoxedCall&, c10::DeviceType)>;
void register_autocast(torch::Library& library, const char* public_op, const AutocastRule& cast);

// The first `count` arguments become the lower-precision type, as for torch's matrix products.
AutocastRule cast_first(int count);
inline void register_autocast(torch::Library& library, const char* public_op, int count) {
  register_autocast(library, public_op, cast_first(count));
}

// `differentiate` runs the private op's calls in which an input needs a gradient.
void register_autograd(torch::Library& library, const char* private_op,
                       void (*differentiate)(const BoxedCall&));

// For an op whose autograd function is in Python: keeps its calls out of there unless an input needs a
// gradient.
void register_autograd_shortcut(torch::Library& library, const char* private_op);

}  // namespace hipattn::ops
