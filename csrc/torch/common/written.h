// What an op owes to the caller's tensors that it writes: `out=`, and caches.
#pragma once

#include <c10/core/GradMode.h>

#include <vector>

#include "host/common/overlap.h"
#include "torch/common/arguments.h"
#include "torch/common/call.h"

namespace hipattn::ops {

// Kernels store whole runs of a row.
inline void check_written_rows(const host::Operand<TorchApi>& written, const at::Tensor& tensor) {
  host::require(written.strides[-1] == 1 || written.shape[-1] <= 1 || tensor.sym_numel() == 0,
                "the last stride of ", written.name, " must be 1, but is ", written.strides[-1]);
  for (int dim = 0; dim < written.rank(); ++dim) {
    host::require(written.strides[dim] != 0 || written.shape[dim] == 1 || tensor.sym_numel() == 0,
                  written.name, " is written, so it can't be broadcast, but has strides ", written.strides);
  }
}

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
  check_written_rows(given, out);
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

using NamedTensors = std::initializer_list<std::pair<const char*, const at::Tensor&>>;

// In the kernel, before any view of `outputs` is taken. No tensor has over 4 dimensions.
template <class Arguments>
void claim_written(Arguments& inputs, NamedTensors outputs, NamedTensors more_inputs = {}) {
  std::vector<host::Footprint> written, read;
  for (const auto& [name, tensor] : outputs) {
    tensor.mutable_data_ptr();  // one that shares its memory until it is written gets its own here
    written.push_back(footprint_of(name, tensor));
  }
  for (const auto& [name, tensor] : more_inputs) read.push_back(footprint_of(name, tensor));
  inputs.for_each_field([&](const char* name, const auto& value) {
    if constexpr (std::is_convertible_v<decltype(value), OptionalTensor>) {
      if (const OptionalTensor& tensor = value) read.push_back(footprint_of(name, *tensor));
    }
  });
  host::require_own_memory(written, read);
}

// autograd must notice if it had saved the old values, and torch bumps no version for a C++ custom op.
inline void note_written(const at::Tensor& tensor) {
  if (!Call::explaining() && !tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
}

}  // namespace hipattn::ops
