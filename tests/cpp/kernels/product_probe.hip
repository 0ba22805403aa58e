#include "kernels/product_probe.h"

#include "hip/runtime/kernel_set.h"

namespace hipattn::kernels {
const KernelSet<ProductProbe, DType::f16, KernelPath::matrix, Ints<0>, Ints<kResidentLeft>> probe_f16(
    "ProductProbe");
const KernelSet<ProductProbe, DType::bf16, KernelPath::matrix, Ints<0>, Ints<kTransposedLeft>> probe_bf16(
    "ProductProbe");
const KernelSet<ProductProbe, DType::f32, KernelPath::scalar, Ints<0>, Ints<kResidentLeft>> probe_f32(
    "ProductProbe");
const KernelSet<ProductProbe, DType::f32, KernelPath::matrix, Ints<0>, Ints<kResidentLeft>> probe_matrix_f32(
    "ProductProbe");
}  // namespace hipattn::kernels
