// Compiles backward.h's kernel, and those built on its parts, for one type and path.
#pragma once

#include "hip/attention/backward.h"
#include "hip/attention/exact_deltas.h"
#include "hip/attention/mask_gradient.h"
#include "hip/runtime/kernel_set.h"

namespace hipattn::kernels {

template <DType Type, KernelPath Path, class Sizes = Ints<32, 64, 128, kAnyHeadSize>>
struct BackwardKernelSets {
  KernelSet<AttentionBackward, Type, Path, Sizes, Ints<kQuerySide, kKeySide>> sides{"AttentionBackward"};
  KernelSet<AttentionMaskGradient, Type, Path, Ints<0>> mask_gradient{"AttentionMaskGradient"};
  // Nothing rounds float32 weights.
  KernelSet<AttentionExactDeltas, Type, Path, Choose<Type == DType::f32, Ints<>, Ints<0>>> exact_deltas{
      "AttentionExactDeltas"};
};

}  // namespace hipattn::kernels
