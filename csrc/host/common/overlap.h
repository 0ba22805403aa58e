// Whether strided tensors share memory. Views that interleave, such as the two halves of one cache, do not.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "hipattn/tensor.h"

namespace hipattn::host {

// The bytes of a tensor's elements.
struct Footprint {
  static constexpr int kMaxRank = 4;

  const char* name;
  int64_t address = 0;
  int64_t element_bytes = 0;  // 0 if there are no elements
  std::array<int64_t, kMaxRank> size{1, 1, 1, 1};
  std::array<int64_t, kMaxRank> stride{};  // in elements
};

template <int Rank>
Footprint footprint_of(const char* name, const TensorView<Rank>& view) {
  Footprint footprint{name, reinterpret_cast<intptr_t>(view.data),
                      view.numel() == 0 ? 0 : element_bytes(view.dtype)};
  for (int dim = 0; dim < Rank; ++dim) {
    footprint.size[dim] = view.size[dim];
    footprint.stride[dim] = view.stride[dim];
  }
  return footprint;
}

template <int Rank>
Footprint footprint_of(const char* name, const std::optional<TensorView<Rank>>& view) {
  return view ? footprint_of(name, *view) : Footprint{name};
}

// For an input that a kernel may overwrite in place: it has none if `out` is that very tensor.
template <int Rank>
Footprint footprint_unless_same(const char* name, const TensorView<Rank>& input,
                                const TensorView<Rank>& out) {
  bool same = input.data == out.data && input.dtype == out.dtype;
  for (int dim = 0; dim < Rank; ++dim) same &= out.size[dim] == 1 || input.stride[dim] == out.stride[dim];
  return same ? Footprint{name} : footprint_of(name, input);
}

// Throws InvalidArgument if an element that is written shares memory with any other element.
void require_own_memory(const std::vector<Footprint>& written, const std::vector<Footprint>& read);

}  // namespace hipattn::host
