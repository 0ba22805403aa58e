#include "hip/runtime/kernel_set.h"
#include "hip/sparse/key_gradients.h"
#include "hip/sparse/key_terms.h"
#include "hip/sparse/key_uses.h"
#include "hip/sparse/query_gradients.h"
#include "hip/sparse/sink_gradient.h"

namespace hipattn::kernels {
namespace {

template <DType Type>
struct ScalarKernels {
  KernelSet<SparseQueryGradients, Type, KernelPath::scalar, Ints<kSmallSparseSize, kLargeSparseSize>> queries{
      "SparseQueryGradients"};
  KernelSet<SparseKeyTerms, Type, KernelPath::scalar, Ints<0>> terms{"SparseKeyTerms"};
  KernelSet<SparseKeyGradients, Type, KernelPath::scalar, Ints<0>> keys{"SparseKeyGradients"};
};

const ScalarKernels<DType::f16> f16;
const ScalarKernels<DType::bf16> bf16;
const ScalarKernels<DType::f32> f32;
const KernelSet<SparseKeyUses, DType::f32, KernelPath::scalar, Ints<0>, Ints<0, 1>> uses("SparseKeyUses");
const KernelSet<SparseSinkGradient, DType::f32, KernelPath::scalar, Ints<0>> sinks("SparseSinkGradient");

}  // namespace
}  // namespace hipattn::kernels
