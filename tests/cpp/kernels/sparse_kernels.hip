#include "hip/runtime/kernel_set.h"
#include "hip/sparse/forward.h"
#include "hip/sparse/key_gradients.h"
#include "hip/sparse/key_terms.h"
#include "hip/sparse/key_uses.h"
#include "hip/sparse/merge.h"
#include "hip/sparse/query_gradients.h"
#include "hip/sparse/record_append.h"
#include "hip/sparse/sink_gradient.h"

namespace hipattn::kernels {
namespace {

template <DType Type, KernelPath Path, int Size>
struct BothPasses {
  KernelSet<SparseForward, Type, Path, Ints<Size>> forward{"SparseForward"};
  KernelSet<SparseQueryGradients, Type, Path, Ints<Size>> queries{"SparseQueryGradients"};
  KernelSet<SparseKeyTerms, Type, Path, Ints<0>> terms{"SparseKeyTerms"};
};

template <DType Type>
struct AnyPath {
  KernelSet<SparseMerge, Type, KernelPath::scalar, Ints<0>> merge{"SparseMerge"};
  KernelSet<SparseKeyGradients, Type, KernelPath::scalar, Ints<0>> keys{"SparseKeyGradients"};
};

// The path depends on whether the target has matrix units.
const BothPasses<DType::bf16, KernelPath::matrix, kLargeSparseSize> bf16;
const BothPasses<DType::bf16, KernelPath::scalar, kLargeSparseSize> scalar_bf16;
const BothPasses<DType::f16, KernelPath::matrix, kSmallSparseSize> f16;
const BothPasses<DType::f16, KernelPath::scalar, kSmallSparseSize> scalar_f16;
const BothPasses<DType::f32, KernelPath::scalar, kSmallSparseSize> f32;
const KernelSet<SparseForward, DType::bf16, KernelPath::matrix, Ints<kLargeSparseSize>,
                Ints<kTallTiles, kShortRecordTiles, kTallRecordTiles>>
    others("SparseForward");
const KernelSet<SparseForward, DType::bf16, KernelPath::scalar, Ints<kLargeSparseSize>,
                Ints<kShortRecordTiles>>
    scalar_records("SparseForward");
const AnyPath<DType::bf16> any_bf16;
const AnyPath<DType::f16> any_f16;
const AnyPath<DType::f32> any_f32;
const KernelSet<SparseKeyUses, DType::f32, KernelPath::scalar, Ints<0>, Ints<0, 1>> uses("SparseKeyUses");
const KernelSet<SparseSinkGradient, DType::f32, KernelPath::scalar, Ints<0>> sinks("SparseSinkGradient");
const KernelSet<RecordAppend, DType::bf16, KernelPath::scalar, Ints<0>> append("RecordAppend");

}  // namespace
}  // namespace hipattn::kernels
