#include "hip/attention/backward_kernel_sets.h"

namespace hipattn::kernels {
const BackwardKernelSets<DType::f16, KernelPath::matrix> backward_f16;
}  // namespace hipattn::kernels
