// The derivative of `_sparse_forward`.
#pragma once

#include "torch/common/dispatch.h"

namespace hipattn::ops {

void differentiate_sparse_attention(const BoxedCall& call);

}  // namespace hipattn::ops
