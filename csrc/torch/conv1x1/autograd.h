// The autograd function of `_conv1x1`. In Python, it would take several times as long as a small call's
// kernels.
#pragma once

#include "torch/common/dispatch.h"

namespace hipattn::ops {

void differentiate_conv1x1(const BoxedCall& call);

}  // namespace hipattn::ops
