// How an op meets torch's dispatcher. Each op is a pair:
//
//   public op    A C++ composite. It checks its arguments, for every device and for fake tensors, and calls
//                the private op. Its last argument is the keyword `str? _path=None`, which `kernel_path`
//                fills.
//   private op   Its last argument is `str path`. Its C++ kernel has the key CUDA, and serves the emulator
//   too.
//                Its CPU, fake and autograd implementations are in Python: see hipattn/_registration.py.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <optional>
#include <string_view>

#include "torch/thread_state.h"

namespace hipattn::ops {

using OptionalPath = std::optional<std::string_view>;

// What a public op hands to its private op.
inline std::string_view resolve_path(OptionalPath path) {
  return name_of(path ? path_named(*path) : thread_state().path);
}

// A handle for calling the op `name`, such as "hipattn::_flash_attn", through the dispatcher.
template <class Kernel>
c10::TypedOperatorHandle<Kernel> find_op(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Kernel>();
}

// Under autocast, the public op's first `count` arguments become the lower-precision type, as for torch's
// matrix products.
void register_autocast(torch::Library& library, const char* public_op, int count);

// Keeps the private op's calls out of its Python autograd function unless an input needs a gradient.
void register_autograd_shortcut(torch::Library& library, const char* private_op);

}  // namespace hipattn::ops
