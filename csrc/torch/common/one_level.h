// Lets a C++ autograd function work under torch.func.
#pragma once

// Private: nothing public hides a transform from `apply`.
#include <ATen/FuncTorchTLS.h>
#include <c10/core/GradMode.h>

#include <memory>

#include "torch/common/dispatch.h"

namespace hipattn::ops {

// torch.func calls an op's autograd kernel once for each level of `grad`, with that level's wrappers. So a
// function that is applied there serves one level, as the formulas of torch's own ops do. torch allows that
// of Python functions (see hipattn/_compat/autograd.py), but `apply` refuses in C++ while it can see a
// transform.
class OneLevel {
 public:
  explicit OneLevel(const BoxedCall& call) {
    for (const c10::IValue& value : call.arguments()) {
      if (!value.isTensor() || !value.toTensor().key_set().has(c10::DispatchKey::FuncTorchGradWrapper))
        continue;
      is_transformed_ = true;
      value.toTensor().grad_fn();  // That of a changed view is made on demand, which may call ops.
    }
    if (is_transformed_) hidden_ = std::move(at::functorch::functorchTLSAccessor());
  }
  OneLevel(const OneLevel&) = delete;
  OneLevel& operator=(const OneLevel&) = delete;
  ~OneLevel() { reveal(); }

  // Runs the op from `forward`, where grad mode is off. The levels below have graphs of their own to record.
  void run_below(const BoxedCall& call) {
    reveal();
    const c10::AutoGradMode grad_mode(is_transformed_);
    call.run_below_autograd();
  }

 private:
  void reveal() {
    if (hidden_) at::functorch::functorchTLSAccessor() = std::move(hidden_);
  }

  bool is_transformed_ = false;
  std::unique_ptr<at::functorch::FuncTorchTLSBase> hidden_;
};

}  // namespace hipattn::ops
