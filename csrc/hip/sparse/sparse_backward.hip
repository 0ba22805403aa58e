#include "hip/runtime/kernel_set.h"
#include "hip/sparse/key_terms.h"
#include "hip/sparse/query_gradients.h"

namespace hipattn::kernels {
namespace {

template <DType Type>
struct MatrixKernels {
  KernelSet<SparseQueryGradients, Type, KernelPath::matrix, Ints<kSmallSparseSize, kLargeSparseSize>> queries{
      "SparseQueryGradients"};
  KernelSet<SparseKeyTerms, Type, KernelPath::matrix, Ints<0>> terms{"SparseKeyTerms"};
};

const MatrixKernels<DType::f16> f16;
const MatrixKernels<DType::bf16> bf16;

}  // namespace
}  // namespace hipattn::kernels
