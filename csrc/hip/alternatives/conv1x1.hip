#include "hip/conv1x1/gemm.h"
#include "hip/runtime/kernel_set.h"

namespace hipattn::kernels {
namespace {

template <DType Type>
using Kernels = KernelSet<Conv1x1, Type, KernelPath::matrix, Ints<kHugeTile>, Ints<0, kRight>>;

const Kernels<DType::f16> f16("Conv1x1");
const Kernels<DType::bf16> bf16("Conv1x1");

}  // namespace
}  // namespace hipattn::kernels
