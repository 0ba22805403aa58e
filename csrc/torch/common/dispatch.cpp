#include "torch/common/dispatch.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>

#include <algorithm>

// From ATen/autocast_mode.h, which includes all of ATen and would double this file's compile time.
namespace at::autocast {
TORCH_API ScalarType get_autocast_dtype(DeviceType device_type);
TORCH_API Tensor cached_cast(ScalarType to_type, const Tensor& arg, DeviceType device_type);
}  // namespace at::autocast

namespace hipattn::ops {
namespace {

using c10::DispatchKey;

class AutocastKernel final : public c10::OperatorKernel {
 public:
  AutocastKernel(DispatchKey key, c10::DeviceType device, int count)
      : key_(key), device_(device), count_(count) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/, torch::jit::Stack* stack) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(key_);
    const at::ScalarType type = at::autocast::get_autocast_dtype(device_);
    c10::IValue* arguments = &torch::jit::peek(*stack, 0, op.schema().arguments().size());
    for (int i = 0; i < count_; ++i) {
      // fp8 is narrower already, and stays.
      if (arguments[i].isTensor() && arguments[i].toTensor().defined() &&
          arguments[i].toTensor().element_size() > 1) {
        arguments[i] = at::autocast::cached_cast(type, arguments[i].toTensor(), device_);
      }
    }
    op.callBoxed(stack);
  }

 private:
  DispatchKey key_;
  c10::DeviceType device_;
  int count_;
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

class AutogradKernel final : public c10::OperatorKernel {
 public:
  explicit AutogradKernel(void (*differentiate)(const BoxedCall&)) : differentiate_(differentiate) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    const BoxedCall call{op, keys, stack};
    needs_gradient(call) ? differentiate_(call) : call.run_below_autograd();
  }

 private:
  void (*differentiate_)(const BoxedCall&);
};

torch::CppFunction autograd_kernel(DispatchKey key, void (*differentiate)(const BoxedCall&)) {
  return torch::dispatch(
      key, torch::CppFunction::makeFromBoxedFunctor(std::make_unique<AutogradKernel>(differentiate)));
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

void register_autocast(torch::Library& library, const char* public_op, int count) {
  for (const auto& [key, device] :
       {std::pair(DispatchKey::AutocastCPU, c10::kCPU), std::pair(DispatchKey::AutocastCUDA, c10::kCUDA)}) {
    auto kernel = std::make_unique<AutocastKernel>(key, device, count);
    library.impl(public_op,
                 torch::dispatch(key, torch::CppFunction::makeFromBoxedFunctor(std::move(kernel))));
  }
}

void register_autograd(torch::Library& library, const char* private_op,
                       void (*differentiate)(const BoxedCall&)) {
  library.impl(private_op, autograd_kernel(DispatchKey::Autograd, differentiate));
}

void register_autograd_shortcut(torch::Library& library, const char* private_op) {
  const auto in_python = [](const BoxedCall& call) {
    call.op.callBoxedForDispatchKey(DispatchKey::Autograd, *call.stack);
  };
  for (const DispatchKey key : {DispatchKey::AutogradCPU, DispatchKey::AutogradCUDA}) {
    library.impl(private_op, autograd_kernel(key, in_python));
  }
}

}  // namespace hipattn::ops
