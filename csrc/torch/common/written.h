// What an op owes to the caller's tensors that it writes: `out=`, and caches.
#pragma once

#include <c10/core/GradMode.h>

#include <vector>

#include "host/common/overlap.h"
#include "torch/common/arguments.h"
#include "torch/common/call.h"

namespace hipattn::ops {

// In the public op. `out` must be like `tokens` but for its last size.
template <class Arguments>
void check_out(Arguments& inputs, const at::Tensor& out, const at::Tensor& tokens,
               const c10::SymInt& columns) {
  const TorchApi api{"q", tokens};
  const auto given = api.operand("out", out);
  given.require_type_of(api.operand("q", tokens));
  c10::SymDimVector size(tokens.sym_sizes());
  size.back() = columns;
  given.require_shape("of the result", host::Shape(size.data(), size.size()));
  host::require(given.strides[-1] == 1 || columns <= 1 || out.sym_numel() == 0,
                "the last stride of out must be 1, but is ", given.strides[-1]);
  for (int dim = 0; dim < given.rank(); ++dim) {
    host::require(given.strides[dim] != 0 || size[dim] == 1 || out.sym_numel() == 0,
                  "out is written, so it can't be broadcast, but has strides ", given.strides);
  }
  if (!c10::GradMode::is_enabled()) return;
  const auto refuse_gradient = [](const char* name, const auto& value) {
    if constexpr (std::is_convertible_v<decltype(value), OptionalTensor>) {
      const OptionalTensor& tensor = value;
      host::require(!tensor || !tensor->requires_grad(), "a call with out= has no gradient, but ", name,
                    " requires grad. Leave out out=, or use torch.no_grad().");
    }
  };
  refuse_gradient("out", out);
  inputs.for_each_field(refuse_gradient);
}

inline host::Footprint footprint_of(const char* name, const at::Tensor& tensor) {
  host::Footprint footprint{name, reinterpret_cast<intptr_t>(tensor.const_data_ptr()),
                            tensor.numel() == 0 ? 0 : tensor.element_size()};
  std::copy(tensor.sizes().begin(), tensor.sizes().end(), footprint.size.begin());
  std::copy(tensor.strides().begin(), tensor.strides().end(), footprint.stride.begin());
  return footprint;
}

// In the kernel, before any view of `out` is taken. No tensor has over 4 dimensions.
template <class Arguments>
void claim_out(Arguments& inputs, const at::Tensor& out) {
  out.mutable_data_ptr();  // one that shares its memory until it is written gets its own here
  std::vector<host::Footprint> read;
  inputs.for_each_field([&](const char* name, const auto& value) {
    if constexpr (std::is_convertible_v<decltype(value), OptionalTensor>) {
      if (const OptionalTensor& tensor = value) read.push_back(footprint_of(name, *tensor));
    }
  });
  host::require_own_memory({footprint_of("out", out)}, read);
}

// autograd must notice if it had saved the old values, and torch bumps no version for a C++ custom op.
inline void note_written(const at::Tensor& tensor) {
  if (!Call::explaining() && !tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
}

}  // namespace hipattn::ops
