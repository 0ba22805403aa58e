#include "hip/runtime/kernel_set.h"
#include "hip/sparse/forward.h"
#include "hip/sparse/merge.h"
#include "hip/sparse/record_append.h"

namespace hipattn::kernels {
namespace {

template <DType Type>
struct ScalarKernels {
  KernelSet<SparseForward, Type, KernelPath::scalar, Ints<kSmallSparseSize, kLargeSparseSize>> forward{
      "SparseForward"};
  KernelSet<SparseMerge, Type, KernelPath::scalar, Ints<0>> merge{"SparseMerge"};
};

const ScalarKernels<DType::f16> f16;
const ScalarKernels<DType::bf16> bf16;
const ScalarKernels<DType::f32> f32;
const KernelSet<SparseForward, DType::bf16, KernelPath::scalar, Ints<kLargeSparseSize>,
                Ints<kShortRecordTiles>>
    records("SparseForward");
const KernelSet<RecordAppend, DType::bf16, KernelPath::scalar, Ints<0>> append("RecordAppend");

}  // namespace
}  // namespace hipattn::kernels
