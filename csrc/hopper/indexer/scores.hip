#include "hip/runtime/kernel_set.h"
#include "hopper/indexer/scores.h"

namespace hipattn::kernels {
const KernelSet<HopperIndexerScores, DType::f16, KernelPath::matrix, Ints<64, 128>> hopper_indexer_f16(
    "HopperIndexerScores");
const KernelSet<HopperIndexerScores, DType::bf16, KernelPath::matrix, Ints<64, 128>> hopper_indexer_bf16(
    "HopperIndexerScores");
const KernelSet<HopperIndexerScores, DType::f16, KernelPath::matrix, Ints<128>, Ints<kStoredAsF32>>
    hopper_indexer_rounding("HopperIndexerScores");
const KernelSet<HopperIndexerScores, DType::e4m3fn, KernelPath::matrix, Ints<128>> hopper_indexer_e4m3fn(
    "HopperIndexerScores");
}  // namespace hipattn::kernels
