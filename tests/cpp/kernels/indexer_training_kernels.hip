#include "hip/indexer/gradients.h"
#include "hip/indexer/key_scatter.h"
#include "hip/indexer/key_sums.h"
#include "hip/runtime/kernel_set.h"

namespace hipattn::kernels {
namespace {

// A target without matrix units takes the scalar path for every type.
template <DType Type>
struct GradientPaths {
  KernelSet<IndexerGradients, Type, KernelPath::matrix, Ints<128>> matrix{"IndexerGradients"};
  KernelSet<IndexerGradients, Type, KernelPath::scalar, Ints<128>> scalar{"IndexerGradients"};
};

const GradientPaths<DType::f16> f16;
const GradientPaths<DType::f32> f32;
const KernelSet<IndexerKeySums, DType::f32, KernelPath::scalar, Ints<0>> sums("IndexerKeySums");
const KernelSet<IndexerKeyScatter, DType::f32, KernelPath::scalar, Ints<0>> scatter("IndexerKeyScatter");

}  // namespace
}  // namespace hipattn::kernels
