#include "hip/conv1x1/kernels.h"

namespace hipattn::kernels {
namespace {

const Conv1x1MatrixKernels<DType::bf16> matrix_bf16;
const PipelinedConv1x1Kernels<DType::bf16> pipelined_bf16;
const KernelSet<PipelinedConv1x1, DType::f16, KernelPath::matrix, Ints<kSmallTile>,
                Ints<0, kRight, kBothSides>>
    pipelined_f16("PipelinedConv1x1");
const Conv1x1ScalarKernels<DType::bf16, Ints<kSmallTile>> scalar_bf16;
const Conv1x1ScalarKernels<DType::f32, Ints<kTinyTile>> f32;
const KernelSet<Conv1x1, DType::f16, KernelPath::scalar, Ints<kSmallTile>> scalar_f16("Conv1x1");
const Conv1x1MatrixKernels<DType::f32> matrix_f32;
const KernelSet<Conv1x1Merge, DType::f32, KernelPath::scalar, Ints<0>> merge("Conv1x1Merge");

}  // namespace
}  // namespace hipattn::kernels
