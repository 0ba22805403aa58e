// The kernels that host/conv1x1/gemm.cpp chooses from.
#pragma once

#include "hip/conv1x1/merge.h"
#include "hip/conv1x1/pipelined_gemm.h"
#include "hip/runtime/kernel_set.h"

namespace hipattn::kernels {

template <DType Type>
struct Conv1x1MatrixKernels {
  template <class Sizes, class Variants>
  using Set = KernelSet<Conv1x1, Type, KernelPath::matrix, Sizes, Variants>;

  Set<Ints<kSmallTile, kLargeTile>, Ints<0, kRight>> usual{"Conv1x1"};
  Set<Ints<kLargeTile>, Ints<kBothSides>> any_strides{"Conv1x1"};
};

template <DType Type>
struct PipelinedConv1x1Kernels {
  template <int Size, class Variants>
  using Set = KernelSet<PipelinedConv1x1, Type, KernelPath::matrix, Ints<Size>, Variants>;

  Set<kLargeTile, Ints<0, kRight, kLeft, kBothSides>> large{"PipelinedConv1x1"};
  Set<kSmallTile, Ints<0, kRight, kBothSides>> small{"PipelinedConv1x1"};
};

template <DType Type, class Sizes>
struct Conv1x1ScalarKernels {
  KernelSet<Conv1x1, Type, KernelPath::scalar, Sizes, Ints<0, kBothSides>> all{"Conv1x1"};
};

}  // namespace hipattn::kernels
