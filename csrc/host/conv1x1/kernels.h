// The convolution's GEMM kernels, and the features that each supports.
#pragma once

#include "host/common/features.h"

namespace hipattn::host {

inline constexpr Feature kGemmScalarPath = "the scalar path";
inline constexpr Feature kGemmFloat32 = "float32";
inline constexpr Feature kEmptyOperands = "empty operands";
inline constexpr Feature kHugeOperands = "operands that span 2 GiB or more";
inline constexpr Feature kAnyOperandLayout = "a loader for these strides and alignments";

inline constexpr KernelSpec kPipelinedGemm{"pipelined", "hip/conv1x1/pipelined_gemm.h", "PipelinedConv1x1"};
inline constexpr KernelSpec kGeneralGemm{
    "general",
    "hip/conv1x1/general_gemm.h",
    "Conv1x1",
    {kGemmScalarPath, kGemmFloat32, kEmptyOperands, kHugeOperands, kAnyOperandLayout}};

}  // namespace hipattn::host
