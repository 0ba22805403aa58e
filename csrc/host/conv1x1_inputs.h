// What the convolution's forward and backward plans share.
#pragma once

#include <initializer_list>

#include "hip/conv1x1/tiles.h"
#include "hipattn/conv1x1.h"
#include "host/checks.h"
#include "host/path_choice.h"

namespace hipattn::host {

template <int Rank>
void require_output(const char* name, const TensorView<Rank>& view, DType dtype,
                    const decltype(TensorView<Rank>::size)& size) {
  require_tensor(name, view, dtype, size);
  for (int dim = 0; dim < Rank && view.numel() > 0; ++dim) {
    require(size[dim] == 1 || view.stride[dim] != 0, name, " must not have the stride 0, but has strides ",
            view.stride);
  }
}

// The pixels of `image` that the stride visits.
TensorView<4> visited_pixels(TensorView<4> image, const std::array<int64_t, 2>& stride);

KernelPath choose_conv1x1_path(const Conv1x1Inputs& inputs, const Device& device, KernelPath requested);

// Lists the launches that have blocks, and the tiles of `product`.
Explanation explain_conv1x1_launches(std::initializer_list<Launch> launches, const KernelId& product,
                                     const Device& device, KernelPath requested);

}  // namespace hipattn::host
