#include "hip/attention/backward_kernel_sets.h"

namespace hipattn::kernels {
const BackwardKernelSets<DType::bf16, KernelPath::matrix> backward_bf16;
}  // namespace hipattn::kernels
