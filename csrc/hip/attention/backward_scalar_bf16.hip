#include "hip/attention/backward_kernel_sets.h"

namespace hipattn::kernels {
const BackwardKernelSets<DType::bf16, KernelPath::scalar> backward_scalar_bf16;
}  // namespace hipattn::kernels
