#include "hip/kv_cache/append.h"
#include "hip/runtime/kernel_set.h"

namespace hipattn::kernels {
namespace {

const KernelSet<CacheAppend, DType::f16, KernelPath::scalar, Ints<0>> f16("CacheAppend");
const KernelSet<CacheAppend, DType::bf16, KernelPath::scalar, Ints<0>> bf16("CacheAppend");
const KernelSet<CacheAppend, DType::f32, KernelPath::scalar, Ints<0>> f32("CacheAppend");

}  // namespace
}  // namespace hipattn::kernels
