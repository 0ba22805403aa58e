// Sees a convolution's tensors as matrices, and finds the widest way to read or write each.
#pragma once

#include <array>
#include <cstdint>

#include "hip/conv1x1/args.h"
#include "hipattn/tensor.h"

namespace hipattn::host {

// An index that runs through several dimensions, the fastest first. None has the size 1, and none merely
// continues the one before it.
class Axis {
 public:
  struct Dim {
    int64_t size = 1;
    int64_t stride = 0;
  };

  Axis() = default;
  Axis(int64_t size, int64_t stride) { append(size, stride); }
  void append(int64_t size, int64_t stride);

  int64_t count() const { return count_; }
  int rank() const { return rank_; }
  const Dim& operator[](int index) const { return dims_[index]; }

 private:
  std::array<Dim, kernels::kJumps + 1> dims_{};
  int rank_ = 0;
  int64_t count_ = 1;
};

// At most one of the axes has several dimensions.
struct Matrix {
  void* data = nullptr;
  DType dtype = DType::f32;
  Axis outer, inner;

  Matrix transposed() const { return {data, dtype, inner, outer}; }
  // The index that memory follows most closely.
  kernels::Index minor() const;
  // The size of the aligned vectors that it runs in: 16, 8, or one element.
  int vector_bytes() const;
  // The other index, which steps from line to line.
  const Axis& lines() const { return minor() == kernels::Index::inner ? outer : inner; }
  // Whether they have one stride, which fits 32 bits.
  bool has_even_lines() const;
  // Whether all of it lies within so many bytes from its first element on. No stride is negative.
  bool lies_within(int64_t bytes) const;
  // Whether it is pixels x channels of dense images, in which any 8 channels make whole chunks.
  bool has_dense_images() const;
  kernels::StridedMatrix for_kernel() const;
};

// Pixels x channels. Pixels are counted along W, then H, then N. With `strip`, a divisor of W, they are
// counted down each strip of that many columns in turn.
Matrix pixel_matrix(const TensorView<4>& image, int64_t strip = 1);

Matrix weight_matrix(const TensorView<2>& weight);

}  // namespace hipattn::host
