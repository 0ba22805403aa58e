#include "hip/attention/backward_kernel_sets.h"

namespace hipattn::kernels {
// Its tiles are 64 wide, so one kernel takes all wider heads.
const BackwardKernelSets<DType::f32, KernelPath::scalar, Ints<32, 64, kAnyHeadSize>> backward_scalar_f32;
}  // namespace hipattn::kernels
