// Plans and launches the GEMM that serves a convolution and its gradients.
#pragma once

#include <optional>

#include "hip/conv1x1/tiles.h"
#include "hipattn/conv1x1.h"
#include "host/conv1x1/matrix.h"

namespace hipattn::host {

// out = left * right^T, plus a bias for each filter.
struct Gemm {
  Matrix left, right, out;
  std::optional<TensorView<1>> bias;
  int pixel_side = kernels::kLeft;
  bool writes_partials = false;  // in place of `out`, for splits of the depth

  int64_t rows() const { return left.outer.count(); }
  int64_t columns() const { return right.outer.count(); }
  int64_t depth() const { return left.inner.count(); }
};

// out = pixels * weight^T + bias, turned so that its columns follow `out` in memory.
Gemm gemm_over_channels(const TensorView<4>& in, const Matrix& weight,
                        const std::optional<TensorView<1>>& bias, const TensorView<4>& out);

Launch gemm_launch(const Gemm& gemm, const KernelId& kernel, const Device& device, int splits = 1);

// Chooses the kernel, and has no workgroups if `out` is empty.
Launch plan_gemm(const Gemm& gemm, const Device& device, KernelPath path);

// The arguments that don't depend on the tiles.
kernels::GemmArgs tensor_args(const Gemm& gemm);

// Throws InvalidArgument if `launch` was planned for other strides or alignments, and doesn't suit these.
void check_gemm_layout(const Gemm& gemm, const Launch& launch, const Device& device, int splits = 1);

// For a portable kernel's launch that is not empty.
kernels::GemmArgs gemm_args(const Gemm& gemm, const Launch& launch, const Device& device, int splits = 1);
void enqueue_gemm(const Gemm& gemm, const Launch& launch, const Device& device, Queue& queue);

}  // namespace hipattn::host
