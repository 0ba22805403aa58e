#include "hip/attention/forward.h"
#include "hip/runtime/kernel_set.h"

namespace hipattn::kernels {
namespace {

template <DType Type>
using Kernels =
    KernelSet<AttentionForward, Type, KernelPath::matrix, Ints<64, 128>, Ints<kAlternativeForward>>;

const Kernels<DType::f16> f16("AttentionForward");
const Kernels<DType::bf16> bf16("AttentionForward");

}  // namespace
}  // namespace hipattn::kernels
