#include "hip/attention/forward.h"
#include "hip/runtime/kernel_set.h"

namespace hipattn::kernels {
const KernelSet<AttentionForward, DType::bf16, KernelPath::matrix,
                Ints<32, 64, 96, 128, 192, 256, kAnyHeadSize>, Ints<kPlainForward>>
    forward_plain_bf16("AttentionForward");
}  // namespace hipattn::kernels
