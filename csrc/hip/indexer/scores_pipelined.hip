#include "hip/indexer/scores_pipelined.h"
#include "hip/runtime/kernel_set.h"

namespace hipattn::kernels {
namespace {

template <DType Type, class Sizes, class Variants = Ints<kStoredAsMultiplied>>
struct Kernels {
  KernelSet<PipelinedIndexerScores, Type, KernelPath::matrix, Sizes, Variants> all{"PipelinedIndexerScores"};
};

const Kernels<DType::f16, Ints<64, 128>> f16;
const Kernels<DType::bf16, Ints<64, 128>> bf16;
const Kernels<DType::f16, Ints<128>, Ints<kStoredAsF32, kStoredAsFp8>> converting;
const Kernels<DType::e4m3fn, Ints<128>> e4m3fn;
const Kernels<DType::e4m3fnuz, Ints<128>> e4m3fnuz;

}  // namespace
}  // namespace hipattn::kernels
