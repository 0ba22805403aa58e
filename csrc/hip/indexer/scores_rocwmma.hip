#include "hip/indexer/scores_rocwmma.h"
#include "hip/runtime/kernel_set.h"

namespace hipattn::kernels {
const KernelSet<IndexerRocwmma, DType::f16, KernelPath::rocwmma, Ints<128, 256>,
                Ints<kStoredAsMultiplied, kStoredAsF32, kStoredAsFp8>>
    indexer_rocwmma_f16("IndexerRocwmma");
const KernelSet<IndexerRocwmma, DType::bf16, KernelPath::rocwmma, Ints<128, 256>> indexer_rocwmma_bf16(
    "IndexerRocwmma");
}  // namespace hipattn::kernels
