#include "hip/indexer/scores_rocwmma.h"
#include "hip/runtime/kernel_set.h"

namespace hipattn::kernels {
namespace {

const KernelSet<IndexerRocwmma, DType::bf16, KernelPath::rocwmma, Ints<128>> bf16("IndexerRocwmma");
const KernelSet<IndexerRocwmma, DType::f16, KernelPath::rocwmma, Ints<256>> f16("IndexerRocwmma");

}  // namespace
}  // namespace hipattn::kernels
