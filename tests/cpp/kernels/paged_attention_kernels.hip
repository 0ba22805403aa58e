// The kernels that only caches reach.
#include "hip/attention/forward.h"
#include "hip/attention/merge.h"
#include "hip/attention/work_list.h"
#include "hip/runtime/kernel_set.h"

namespace hipattn::kernels {
namespace {

template <DType Type, int Size, int... Variants>
using Forward = KernelSet<AttentionForward, Type, KernelPath::matrix, Ints<Size>, Ints<Variants...>>;

const Forward<DType::bf16, 128, kPagedForward, kFp8PagedForward> paged("AttentionForward");
const Forward<DType::bf16, 256, kPagedForward, kFp8PagedForward> paged_256("AttentionForward");
const Forward<DType::f16, 64, kDecodeForward> decode_64("AttentionForward");
const Forward<DType::bf16, 128, kDecodeForward, kE4m3fnDecodeForward, kE4m3fnuzDecodeForward> decode_128(
    "AttentionForward");
const Forward<DType::bf16, 256, kDecodeForward, kE4m3fnDecodeForward, kE4m3fnuzDecodeForward> decode_bf16_256(
    "AttentionForward");
const Forward<DType::f16, 256, kDecodeForward, kE4m3fnDecodeForward, kE4m3fnuzDecodeForward> decode_256(
    "AttentionForward");
const KernelSet<AttentionWorkList, DType::f32, KernelPath::scalar, Ints<0>> work_list("AttentionWorkList");
const KernelSet<AttentionMerge, DType::bf16, KernelPath::scalar, Ints<0>, Ints<1>> merge("AttentionMerge");
const KernelSet<AttentionMerge, DType::f16, KernelPath::scalar, Ints<0>, Ints<1>> merge_f16("AttentionMerge");

}  // namespace
}  // namespace hipattn::kernels
