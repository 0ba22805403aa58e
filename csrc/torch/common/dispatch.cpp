#include "torch/common/dispatch.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>

#include <algorithm>

namespace hipattn::ops {
namespace {

using c10::DispatchKey;

// torch takes a boxed kernel that has state only as a class.
class BoxedKernel final : public c10::OperatorKernel {
 public:
  explicit BoxedKernel(BoxedFunction function) : function_(std::move(function)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    function_({op, keys, stack});
  }

 private:
  BoxedFunction function_;
};

bool needs_gradient(const BoxedCall& call) {
  bool requires_grad = false;
  for (const c10::IValue& value : call.arguments()) {
    if (!value.isTensor() || !value.toTensor().defined()) continue;
    if (value.toTensor()._fw_grad(0).defined())
      refuse_derivative("hipattn's ops have no forward-mode derivative");
    requires_grad |= value.toTensor().requires_grad();
  }
  return requires_grad && c10::GradMode::is_enabled();
}

BoxedFunction autograd_kernel(void (*differentiate)(const BoxedCall&)) {
  return
      [=](const BoxedCall& call) { needs_gradient(call) ? differentiate(call) : call.run_below_autograd(); };
}

// This and its callers read dispatch keys and `_fw_grad`, which are private. Nothing public tells whether a
// mode, a transform or a tangent is present without making a call.
bool has_usual_keys(const at::Tensor& tensor, c10::DispatchKeySet of_thread) {
  constexpr c10::DispatchKeySet kUsual = c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                         c10::autocast_dispatch_keyset |
                                         c10::DispatchKeySet(DispatchKey::BackendSelect);
  const DispatchKey first = ((tensor.key_set() | of_thread) - kUsual).highestPriorityTypeId();
  return (first == DispatchKey::CUDA || first == DispatchKey::CPU) && !tensor._fw_grad(0).defined();
}

}  // namespace

c10::IValue& BoxedCall::named(std::string_view name, const std::vector<c10::Argument>& list) const {
  const auto found =
      std::find_if(list.begin(), list.end(), [&](const c10::Argument& each) { return each.name() == name; });
  return stack->at(stack->size() - (list.end() - found));
}

// Private, but what torch's own autograd kernels do to reach the ones below them.
void BoxedCall::run_below_autograd() const {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, stack);
}

// Python raises it. A torch that clang-cl built, as AMD's for Windows is, may not export the constructor of
// c10::NotImplementedError.
void refuse_derivative(const char* message) {
  torch::jit::Stack stack{c10::List<at::Tensor>(), c10::List<int64_t>(), at::kFloat, message};
  find_op("hipattn::_refuse_gradient").callBoxedForDispatchKey(DispatchKey::CompositeExplicitAutograd, stack);
}

bool is_plain(const at::Tensor& tensor) {
  return has_usual_keys(tensor, c10::impl::tls_local_dispatch_key_set().included_);
}

bool goes_straight_to_autograd(std::initializer_list<std::optional<at::Tensor>> tensors) {
  constexpr c10::DispatchKeySet kTransforms(DispatchKey::FuncTorchDynamicLayerFrontMode);
  const c10::impl::LocalDispatchKeySet thread = c10::impl::tls_local_dispatch_key_set();
  return !thread.excluded_.has(DispatchKey::AutogradFunctionality) &&
         std::all_of(tensors.begin(), tensors.end(), [&](const std::optional<at::Tensor>& tensor) {
           return !tensor || !tensor->defined() || has_usual_keys(*tensor, thread.included_ & kTransforms);
         });
}

void register_boxed(torch::Library& library, const char* op, DispatchKey key, BoxedFunction function) {
  auto kernel = std::make_unique<BoxedKernel>(std::move(function));
  library.impl(op, torch::dispatch(key, torch::CppFunction::makeFromBoxedFunctor(std::move(kernel))));
}

void register_autocast(torch::Library& library, const char* public_op, const AutocastRule& cast) {
  for (const DispatchKey key : {DispatchKey::AutocastCPU, DispatchKey::AutocastCUDA}) {
    register_boxed(library, public_op, key, [=](const BoxedCall& call) {
      const c10::impl::ExcludeDispatchKeyGuard no_autocast(key);
      cast(call, key == DispatchKey::AutocastCPU ? c10::kCPU : c10::kCUDA);
      call.op.callBoxed(call.stack);
    });
  }
}

AutocastRule cast_first(int count) {
  return [=](const BoxedCall& call, c10::DeviceType device) {
    for (int index = 0; index < count; ++index) {
      c10::IValue& value = torch::jit::peek(*call.stack, index, call.arguments().size());
      // fp8 is narrower already, and stays.
      if (!value.isTensor() || !value.toTensor().defined() || value.toTensor().element_size() == 1) continue;
      value = at::autocast::cached_cast(at::autocast::get_autocast_dtype(device), value.toTensor(), device);
    }
  };
}

void register_autograd(torch::Library& library, const char* private_op,
                       void (*differentiate)(const BoxedCall&)) {
  register_boxed(library, private_op, DispatchKey::Autograd, autograd_kernel(differentiate));
}

void register_autograd_shortcut(torch::Library& library, const char* private_op) {
  const auto in_python = [](const BoxedCall& call) {
    call.op.callBoxedForDispatchKey(DispatchKey::Autograd, *call.stack);
  };
  for (const DispatchKey key : {DispatchKey::AutogradCPU, DispatchKey::AutogradCUDA}) {
    register_boxed(library, private_op, key, autograd_kernel(in_python));
  }
}

}  // namespace hipattn::ops
