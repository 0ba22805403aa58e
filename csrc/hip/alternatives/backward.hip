#include "hip/attention/backward.h"
#include "hip/runtime/kernel_set.h"

namespace hipattn::kernels {
namespace {

template <DType Type>
using Kernels = KernelSet<AttentionBackward, Type, KernelPath::matrix, Ints<64, 128>,
                          Ints<kQuerySide | kAlternativeBackward, kKeySide | kAlternativeBackward>>;

const Kernels<DType::f16> f16("AttentionBackward");
const Kernels<DType::bf16> bf16("AttentionBackward");

}  // namespace
}  // namespace hipattn::kernels
