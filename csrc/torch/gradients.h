// The autograd functions of `_flash_attn` and `_conv1x1`. In Python, they would take several times as long as
// a small call's kernels.
#pragma once

#include "torch/dispatch.h"

namespace hipattn::ops {

void differentiate_attention(const BoxedCall& call);
void differentiate_conv1x1(const BoxedCall& call);

}  // namespace hipattn::ops
