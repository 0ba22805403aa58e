#include "hip/merge/merge_parts.h"
#include "hip/runtime/kernel_set.h"

namespace hipattn::kernels {
namespace {

const KernelSet<MergeParts, DType::f16, KernelPath::scalar, Ints<0>> f16("MergeParts");
const KernelSet<MergeParts, DType::bf16, KernelPath::scalar, Ints<0>> bf16("MergeParts");
const KernelSet<MergeParts, DType::f32, KernelPath::scalar, Ints<0>> f32("MergeParts");

}  // namespace
}  // namespace hipattn::kernels
