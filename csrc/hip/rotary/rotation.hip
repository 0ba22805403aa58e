#include "hip/rotary/rotation.h"
#include "hip/runtime/kernel_set.h"

namespace hipattn::kernels {
namespace {

const KernelSet<Rotation, DType::f16, KernelPath::scalar, Ints<0>> f16("Rotation");
const KernelSet<Rotation, DType::bf16, KernelPath::scalar, Ints<0>> bf16("Rotation");
const KernelSet<Rotation, DType::f32, KernelPath::scalar, Ints<0>> f32("Rotation");

}  // namespace
}  // namespace hipattn::kernels
