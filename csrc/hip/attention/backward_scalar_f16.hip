#include "hip/attention/backward_kernel_sets.h"

namespace hipattn::kernels {
const BackwardKernelSets<DType::f16, KernelPath::scalar> backward_scalar_f16;
}  // namespace hipattn::kernels
