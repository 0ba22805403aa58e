#include "hip/conv1x1/kernels.h"

namespace hipattn::kernels {
namespace {

const Conv1x1MatrixKernels<DType::f32> kernels;

}  // namespace
}  // namespace hipattn::kernels
