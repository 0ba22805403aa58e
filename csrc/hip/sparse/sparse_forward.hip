#include "hip/runtime/kernel_set.h"
#include "hip/sparse/forward.h"

namespace hipattn::kernels {
namespace {

template <DType Type>
struct MatrixKernels {
  KernelSet<SparseForward, Type, KernelPath::matrix, Ints<kSmallSparseSize>, Ints<kShortTiles>> small{
      "SparseForward"};
  KernelSet<SparseForward, Type, KernelPath::matrix, Ints<kLargeSparseSize>, Ints<kShortTiles, kTallTiles>>
      large{"SparseForward"};
};

const MatrixKernels<DType::f16> f16;
const MatrixKernels<DType::bf16> bf16;
const KernelSet<SparseForward, DType::bf16, KernelPath::matrix, Ints<kLargeSparseSize>,
                Ints<kShortRecordTiles, kTallRecordTiles>>
    records("SparseForward");

}  // namespace
}  // namespace hipattn::kernels
