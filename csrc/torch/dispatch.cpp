#include "torch/dispatch.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>

// From ATen/autocast_mode.h, which includes all of ATen and would double this file's compile time.
namespace at::autocast {
TORCH_API ScalarType get_autocast_dtype(DeviceType device_type);
TORCH_API Tensor cached_cast(ScalarType to_type, const Tensor& arg, DeviceType device_type);
}  // namespace at::autocast

namespace hipattn::ops {
namespace {

using c10::DispatchKey;

c10::IValue* first_argument(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  return stack->data() + stack->size() - op.schema().arguments().size();
}

class AutocastKernel final : public c10::OperatorKernel {
 public:
  AutocastKernel(DispatchKey key, c10::DeviceType device, int count)
      : key_(key), device_(device), count_(count) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/, torch::jit::Stack* stack) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(key_);
    const at::ScalarType type = at::autocast::get_autocast_dtype(device_);
    c10::IValue* arguments = first_argument(op, stack);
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

void autograd_shortcut(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  bool requires_grad = false, is_transformed = false;
  for (const c10::IValue* value = first_argument(op, stack); value != stack->data() + stack->size();
       ++value) {
    if (!value->isTensor() || !value->toTensor().defined()) continue;
    TORCH_CHECK_NOT_IMPLEMENTED(!value->toTensor()._fw_grad(0).defined(),
                                "hipattn's ops have no forward-mode derivative");
    requires_grad |= value->toTensor().requires_grad();
    is_transformed |= value->toTensor().key_set().has(DispatchKey::FuncTorchGradWrapper);
  }
  if (requires_grad && c10::GradMode::is_enabled()) {
    TORCH_CHECK_NOT_IMPLEMENTED(!is_transformed,
                                "torch.func can't differentiate hipattn's ops: use torch.autograd.grad");
    return op.callBoxedForDispatchKey(DispatchKey::Autograd, *stack);
  }
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, stack);
}

}  // namespace

void register_autocast(torch::Library& library, const char* public_op, int count) {
  for (const auto& [key, device] :
       {std::pair(DispatchKey::AutocastCPU, c10::kCPU), std::pair(DispatchKey::AutocastCUDA, c10::kCUDA)}) {
    auto kernel = std::make_unique<AutocastKernel>(key, device, count);
    library.impl(public_op,
                 torch::dispatch(key, torch::CppFunction::makeFromBoxedFunctor(std::move(kernel))));
  }
}

void register_autograd_shortcut(torch::Library& library, const char* private_op) {
  for (const DispatchKey key : {DispatchKey::AutogradCPU, DispatchKey::AutogradCUDA}) {
    library.impl(private_op,
                 torch::dispatch(key, torch::CppFunction::makeFromBoxedFunction<&autograd_shortcut>()));
  }
}

}  // namespace hipattn::ops
