// The kernels that host/conv1x1/gemm.cpp chooses from.
#pragma once

#include "hip/conv1x1/merge.h"
#include "hip/conv1x1/pipelined_gemm.h"
#include "hip/runtime/kernel_set.h"

namespace hipattn::kernels {

template <DType Type>
struct Conv1x1MatrixKernels {
  template <int Size, class Variants>
  using Set = KernelSet<Conv1x1, Type, KernelPath::matrix, Ints<Size>, Variants>;

  Set<kLargeTile, Ints<0, kRight, kBothSides>> large{"Conv1x1"};
  // The pipelined kernel takes nearly all 16-bit GEMMs that need no gathering.
  Set<kSmallTile, Choose<Type == DType::f32, Ints<0, kRight>, Ints<kRight>>> small{"Conv1x1"};
};

template <DType Type>
struct PipelinedConv1x1Kernels {
  template <int Size, class Variants>
  using Set = KernelSet<PipelinedConv1x1, Type, KernelPath::matrix, Ints<Size>, Variants>;

  Set<kLargeTile, Ints<0, kRight, kLeft, kBothSides, kGatheredPixels, kSmallImages>> large{
      "PipelinedConv1x1"};
  Set<kSmallTile, Ints<0, kRight, kBothSides, kGatheredPixels>> small{"PipelinedConv1x1"};
};

template <DType Type, class Sizes>
struct Conv1x1ScalarKernels {
  KernelSet<Conv1x1, Type, KernelPath::scalar, Sizes, Ints<0, kBothSides>> all{"Conv1x1"};
};

}  // namespace hipattn::kernels
