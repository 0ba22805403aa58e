#pragma once

#include <array>
#include <cstdint>

#include "hipattn/types.h"

namespace hipattn {

// Device memory that the caller owns. Strides count elements. They may be 0 in an input, and never negative.
template <int Rank>
struct TensorView {
  void* data = nullptr;
  DType dtype = DType::f32;
  std::array<int64_t, Rank> size{};
  std::array<int64_t, Rank> stride{};

  int64_t numel() const {
    int64_t count = 1;
    for (const int64_t extent : size) count *= extent;
    return count;
  }
};

template <int Rank>
TensorView<Rank> dense_view(void* data, DType dtype, const std::array<int64_t, Rank>& size) {
  TensorView<Rank> view{data, dtype, size, {}};
  int64_t stride = 1;
  for (int dim = Rank - 1; dim >= 0; --dim) {
    view.stride[dim] = stride;
    stride *= size[dim];
  }
  return view;
}

const char* name_of(DType dtype);

}  // namespace hipattn
