#include "hip/attention/forward.h"
#include "hip/runtime/kernel_set.h"

namespace hipattn::kernels {
const KernelSet<AttentionForward, DType::f16, KernelPath::matrix, Ints<64, 128, 256>,
                Ints<kPagedForward, kFp8PagedForward>>
    forward_paged_f16("AttentionForward");
const KernelSet<AttentionForward, DType::f16, KernelPath::matrix, Ints<64, 128, 256>,
                Ints<kDecodeForward, kE4m3fnDecodeForward, kE4m3fnuzDecodeForward>>
    forward_decode_f16("AttentionForward");
}  // namespace hipattn::kernels
