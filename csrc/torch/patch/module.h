#pragma once

#include <pybind11/pybind11.h>

namespace hipattn::ops {

// Adds what hipattn/_integrations/patch needs to `module`, and puts the patch's kernels into torch's
// dispatcher.
void define_patch(pybind11::module_& module);

}  // namespace hipattn::ops
