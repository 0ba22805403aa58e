#include "hip/attention/backward_kernel_sets.h"
#include "hip/attention/forward.h"

namespace hipattn::kernels {
namespace {

using Sizes = Ints<32, 64, 128, kAnyHeadSize>;

const KernelSet<AttentionForward, DType::f32, KernelPath::matrix, Sizes> forward("AttentionForward");
const BackwardKernelSets<DType::f32, KernelPath::matrix, Sizes> backward;

}  // namespace
}  // namespace hipattn::kernels
