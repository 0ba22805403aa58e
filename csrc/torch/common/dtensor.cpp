// Importing DTensor takes about a second, so its sharding rules are registered when one first reaches an op.
#include <ATen/core/PythonFallbackKernel.h>
#include <torch/csrc/utils/pybind.h>

#include "torch/common/dispatch.h"

namespace hipattn::ops {
namespace {

namespace py = pybind11;
using c10::DispatchKey;

// Only calls with a tensor subclass or a dispatch mode have this key, and it comes before their handlers.
void load_sharding_rules(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  if (const at::Tensor first = BoxedCall{op, keys, stack}.arguments().front().toTensor();
      first.key_set().has(DispatchKey::Python)) {
    const py::gil_scoped_acquire gil;
    if (py::hasattr(py::type::of(py::cast(first)), "device_mesh")) {
      py::module_::import("hipattn._integrations.dtensor");
    }
  }
  // The rest is what torch does at this key for every other op.
  const at::impl::MaybeSetTLSOnEntryGuard snapshot;
  op.redispatchBoxed(
      keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, DispatchKey::PythonTLSSnapshot), stack);
}

}  // namespace

TORCH_LIBRARY_IMPL(hipattn, PythonTLSSnapshot, library) {
  // In inference mode, DTensor's own handler decomposes the public op, and the private one skips this key.
  for (const char* name :
       {"flash_attn", "_flash_attn_varlen", "conv1x1", "_flash_attn", "_flash_attn_paged", "_conv1x1"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<load_sharding_rules>());
  }
}

}  // namespace hipattn::ops
