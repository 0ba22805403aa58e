#include "hip/attention/backward.h"
#include "hip/attention/forward.h"
#include "hip/attention/mask_gradient.h"
#include "hip/runtime/kernel_set.h"

namespace hipattn::kernels {
namespace {

using Sizes = Ints<32, 64, 128, kAnyHeadSize>;

const KernelSet<AttentionForward, DType::f32, KernelPath::matrix, Sizes> forward("AttentionForward");
const KernelSet<AttentionBackward, DType::f32, KernelPath::matrix, Sizes, Ints<kQuerySide, kKeySide>>
    backward("AttentionBackward");
const KernelSet<AttentionMaskGradient, DType::f32, KernelPath::matrix, Ints<0>> mask_gradient(
    "AttentionMaskGradient");

}  // namespace
}  // namespace hipattn::kernels
