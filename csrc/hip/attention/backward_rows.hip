#include "hip/attention/row_terms.h"
#include "hip/attention/sink_gradient.h"
#include "hip/runtime/kernel_set.h"

namespace hipattn::kernels {
const KernelSet<AttentionRowTerms, DType::f16, KernelPath::scalar, Ints<0>, Ints<0, 1>> terms_f16(
    "AttentionRowTerms");
const KernelSet<AttentionRowTerms, DType::bf16, KernelPath::scalar, Ints<0>> terms_bf16("AttentionRowTerms");
const KernelSet<AttentionRowTerms, DType::f32, KernelPath::scalar, Ints<0>> terms_f32("AttentionRowTerms");
const KernelSet<AttentionSinkGradient, DType::f32, KernelPath::scalar, Ints<0>> sinks(
    "AttentionSinkGradient");
}  // namespace hipattn::kernels
