#include "hip/runtime/kernel_set.h"
#include "hopper/attention/compact_forward.h"

namespace hipattn::kernels {
const KernelSet<HopperCompactForward, DType::f16, KernelPath::matrix, Ints<64, 128>> compact_f16(
    "HopperCompactForward");
const KernelSet<HopperCompactForward, DType::bf16, KernelPath::matrix, Ints<64, 128>> compact_bf16(
    "HopperCompactForward");
}  // namespace hipattn::kernels
