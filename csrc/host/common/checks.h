// Argument checks that the plans share. Messages are built only on failure.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <limits>
#include <sstream>
#include <string>
#include <tuple>

#include "hipattn/error.h"
#include "hipattn/tensor.h"

namespace hipattn::host {

// Lengths and counts of workgroups stay this far below 2^31, so that kernels can count in `int`.
inline constexpr int64_t kMaxCount = (int64_t{1} << 31) - (int64_t{1} << 16);

inline std::ostream& operator<<(std::ostream& stream, DType dtype) { return stream << name_of(dtype); }

template <size_t Rank>
std::ostream& operator<<(std::ostream& stream, const std::array<int64_t, Rank>& shape) {
  for (size_t dim = 0; dim < Rank; ++dim) stream << (dim == 0 ? "[" : ", ") << shape[dim];
  return stream << "]";
}

template <class... Parts>
std::string join(const Parts&... parts) {
  std::ostringstream stream;
  (stream << ... << parts);
  return stream.str();
}

// Apart from `require`, so that the compiler inlines the test and not the message.
template <class... Parts>
[[noreturn]] void refuse(const Parts&... message) {
  throw InvalidArgument(join(message...));
}

template <class... Parts>
inline void require(bool condition, const Parts&... message) {
  if (!condition) refuse(message...);
}

constexpr bool is_float(DType dtype) {
  return dtype == DType::f16 || dtype == DType::bf16 || dtype == DType::f32;
}

template <size_t Rank>
bool has_negative(const std::array<int64_t, Rank>& values) {
  return std::apply([](auto... value) { return (value | ...) < 0; }, values);
}

template <size_t Rank>
bool has_zero(const std::array<int64_t, Rank>& values) {
  return std::apply([](auto... value) { return ((value == 0) || ...); }, values);
}

template <int Rank>
void require_tensor(const char* name, const TensorView<Rank>& view, DType dtype,
                    const decltype(TensorView<Rank>::size)& size) {
  require(view.dtype == dtype, name, " must be ", dtype, ", but is ", view.dtype);
  require(view.size == size, name, " must have shape ", size, ", but has ", view.size);
}

template <int Rank>
void require_writable(const char* name, const TensorView<Rank>& view) {
  bool repeats = false;
  for (int dim = 0; dim < Rank; ++dim) repeats |= view.size[dim] > 1 && view.stride[dim] == 0;
  require(!repeats || has_zero(view.size), name, " is written, so it can't be broadcast, but has strides ",
          view.stride);
}

// Kernels store whole runs of a row.
template <int Rank>
void require_contiguous_rows(const char* name, const TensorView<Rank>& view) {
  require(view.stride[Rank - 1] == 1 || view.size[Rank - 1] == 1 || view.numel() == 0, "the last stride of ",
          name, " must be 1, but is ", view.stride[Rank - 1]);
}

// Of sizes. It stops at the largest int64_t, which the sizes of tensors that hold nothing can pass.
constexpr int64_t product_of(std::initializer_list<int64_t> sizes) {
  constexpr int64_t kLargest = std::numeric_limits<int64_t>::max();
  int64_t product = 1;
  for (const int64_t size : sizes) {
    const bool is_safe = (product | size) >> 31 == 0;  // spares the division
    product = is_safe || size <= 0 || product <= kLargest / size ? product * size : kLargest;
  }
  return product;
}

inline void require_count(const char* what, int64_t count, int64_t most = kMaxCount) {
  require(count >= 0, what, " must not be negative, but is ", count);
  require(count <= most, what, " is ", count, ", but at most ", most, " is supported");
}

inline void require_workspace(const void* workspace, int64_t bytes) {
  require(bytes == 0 || (workspace != nullptr && reinterpret_cast<uintptr_t>(workspace) % 16 == 0),
          "this plan needs ", bytes, " bytes of workspace, aligned to 16 bytes");
}

// Whether every run along `dim` is contiguous and starts on a multiple of `alignment` bytes, a power of two.
template <int Rank>
bool has_aligned_runs(const TensorView<Rank>& view, int dim, int alignment = 16) {
  uint64_t steps = 0;
  for (int other = 0; other < Rank; ++other) {
    if (other != dim && view.size[other] > 1) steps |= view.stride[other];
  }
  const uint64_t starts = reinterpret_cast<uintptr_t>(view.data) | steps * element_bytes(view.dtype);
  return (starts & (alignment - 1)) == 0 && (view.size[dim] <= 1 || view.stride[dim] == 1);
}

}  // namespace hipattn::host
