// What the host passes to the row terms' kernel. hipattn/attention_backward.h says what the tensors mean.
#pragma once

#include "hip/attention/backward_args.h"

namespace hipattn::kernels {

struct RowTermsArgs : BackwardArgs {
  HeadsView lse, delta;
};

}  // namespace hipattn::kernels
