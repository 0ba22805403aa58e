#include "hip/conv1x1/kernels.h"

namespace hipattn::kernels {
namespace {

const Conv1x1ScalarKernels<DType::f16, Ints<kSmallTile>> f16;
const Conv1x1ScalarKernels<DType::bf16, Ints<kSmallTile>> bf16;
const Conv1x1ScalarKernels<DType::f32, Ints<kTinyTile, kSmallTile>> f32;
const KernelSet<Conv1x1Merge, DType::f32, KernelPath::scalar, Ints<0>> merge("Conv1x1Merge");

}  // namespace
}  // namespace hipattn::kernels
