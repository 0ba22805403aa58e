#include "hip/attention/forward.h"
#include "hip/attention/merge.h"
#include "hip/attention/offset_check.h"
#include "hip/attention/work_list.h"
#include "hip/runtime/kernel_set.h"

namespace hipattn::kernels {
namespace {

template <DType Type>
struct Kernels {
  KernelSet<AttentionForward, Type, KernelPath::scalar, Ints<32, 64, 128, kAnyHeadSize>> forward{
      "AttentionForward"};
  KernelSet<AttentionMerge, Type, KernelPath::scalar, Ints<0>, Ints<0, 1>> merge{"AttentionMerge"};
};

const Kernels<DType::f16> f16;
const Kernels<DType::bf16> bf16;
const Kernels<DType::f32> f32;
const KernelSet<AttentionOffsetCheck, DType::f32, KernelPath::scalar, Ints<0>> offset_check(
    "AttentionOffsetCheck");
const KernelSet<AttentionWorkList, DType::f32, KernelPath::scalar, Ints<0>> work_list("AttentionWorkList");

}  // namespace
}  // namespace hipattn::kernels
