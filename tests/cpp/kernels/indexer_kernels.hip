#include "hip/indexer/page_check.h"
#include "hip/indexer/scores_pipelined.h"
#include "hip/indexer/select.h"
#include "hip/runtime/kernel_set.h"

namespace hipattn::kernels {
namespace {

// A target without matrix units takes the scalar path for every type.
template <DType Type, int Size, int Variant = kStoredAsMultiplied>
struct BothPaths {
  KernelSet<IndexerScores, Type, KernelPath::matrix, Ints<Size>, Ints<Variant>> matrix{"IndexerScores"};
  KernelSet<IndexerScores, Type, KernelPath::scalar, Ints<Size>, Ints<Variant>> scalar{"IndexerScores"};
};

template <DType Type, int Variant = kStoredAsMultiplied>
struct Pipelined {
  KernelSet<PipelinedIndexerScores, Type, KernelPath::matrix, Ints<128>, Ints<Variant>> all{
      "PipelinedIndexerScores"};
};

const Pipelined<DType::bf16> pipelined_bf16;
const Pipelined<DType::f16, kStoredAsF32> pipelined_rounded;
const Pipelined<DType::f16, kStoredAsFp8> pipelined_fp8;
const Pipelined<DType::e4m3fn> pipelined_e4m3fn;
const Pipelined<DType::e4m3fnuz> pipelined_e4m3fnuz;
const BothPaths<DType::bf16, 128> bf16;
const BothPaths<DType::f16, 256> f16;
const BothPaths<DType::f16, 128, kStoredAsFp8> fp8;
const KernelSet<IndexerScores, DType::f16, KernelPath::matrix, Ints<128>, Ints<kStoredAsF32>> rounded(
    "IndexerScores");
const KernelSet<IndexerScores, DType::e4m3fn, KernelPath::matrix, Ints<128>> e4m3fn("IndexerScores");
const KernelSet<IndexerScores, DType::e4m3fnuz, KernelPath::matrix, Ints<128>> e4m3fnuz("IndexerScores");
const BothPaths<DType::f32, 128> f32;
const KernelSet<IndexerSelect, DType::f32, KernelPath::scalar, Ints<0>> select("IndexerSelect");
const KernelSet<IndexerPageCheck, DType::f32, KernelPath::scalar, Ints<0>> page_check("IndexerPageCheck");

}  // namespace
}  // namespace hipattn::kernels
