#include "hip/runtime/kernel_set.h"
#include "hopper/conv1x1/gemm.h"

namespace hipattn::kernels {
namespace {

template <DType Type>
using Kernels =
    KernelSet<HopperConv1x1, Type, KernelPath::matrix, Ints<64, 128, 192, 256>, Ints<0, kLeft, kWholeImages>>;

const Kernels<DType::f16> f16("HopperConv1x1");
const Kernels<DType::bf16> bf16("HopperConv1x1");

}  // namespace
}  // namespace hipattn::kernels
