// Device memory of one element type.
#pragma once

#include <array>
#include <cstdint>
#include <stdexcept>
#include <vector>

#include "hipattn/tensor.h"
#include "support/values.h"

namespace hipattn::test {

class Buffer {
 public:
  // Every bit starts as 1, which is NaN in a float type and -1 in an integer.
  Buffer(DType dtype, int64_t count);
  Buffer(DType dtype, const Values& values);
  Buffer(Buffer&& other) noexcept;
  Buffer& operator=(Buffer&& other) noexcept;
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer();

  // At least `bytes` of NaN.
  static Buffer workspace(int64_t bytes) { return {DType::f32, (bytes + 3) / 4}; }

  DType dtype() const { return dtype_; }
  int64_t count() const { return count_; }

  template <class Element = void>
  Element* data() const {
    return static_cast<Element*>(data_);
  }

  // As in `buffer.view<2>({rows, columns})`.
  template <int Rank>
  TensorView<Rank> view(const std::array<int64_t, Rank>& size) const {
    const TensorView<Rank> dense = dense_view<Rank>(data_, dtype_, size);
    if (dense.numel() > count_) throw std::length_error("the view is larger than its buffer");
    return dense;
  }

  // Rounds the values to the buffer's type. There must be count() of them.
  void upload(const Values& values);

  template <class Number>
  void upload(const std::vector<Number>& values) {
    upload(Values(values.begin(), values.end()));
  }

  Values download() const;

 private:
  size_t bytes() const { return count_ * element_bytes(dtype_); }

  DType dtype_;
  int64_t count_;
  void* data_;
};

}  // namespace hipattn::test
