// Records what a plan was made for, and holds a launch to it.
//
// Each op lists its parameters once, in a function that calls `input`, `output` and `option` on either class.
// Inputs come before outputs. Every call pays for both, so they have no loops over dimensions, and all that a
// message needs is found only on failure.
#pragma once

#include <array>
#include <cstring>
#include <optional>
#include <tuple>
#include <utility>

#include "hipattn/plan.h"
#include "host/common/checks.h"

namespace hipattn::host {

// An option takes one word of the basis. A tensor takes its type and its sizes, or else this alone.
inline constexpr int64_t kAbsentTensor = -1;

template <class Value>
int64_t word_of(Value value) {
  int64_t word = 0;
  std::memcpy(&word, &value, sizeof value);
  return word;
}

template <size_t Rank>
bool has_negative(const std::array<int64_t, Rank>& values) {
  return std::apply([](auto... value) { return (value | ...) < 0; }, values);
}

template <size_t Rank>
bool has_zero(const std::array<int64_t, Rank>& values) {
  return std::apply([](auto... value) { return ((value == 0) || ...); }, values);
}

// Records the device as the requested path sees it, and returns that record, which is the one to plan for.
// Throws InvalidArgument for a device that no plan can serve.
const Device& record_device(detail::PlanBasis& basis, const Device& device, KernelPath requested);

class BasisRecorder {
 public:
  explicit BasisRecorder(detail::PlanBasis& basis)
      : next_(basis.words.data()), end_(next_ + basis.words.size()) {}

  template <int Rank>
  void input(const char* name, const TensorView<Rank>& view) {
    if (has_negative(view.size)) refuse(name, " has a negative size: ", view.size);
    int64_t* words = take(1 + Rank);
    words[0] = static_cast<int64_t>(view.dtype);
    std::memcpy(words + 1, view.size.data(), sizeof view.size);
  }

  template <int Rank>
  void input(const char* name, const std::optional<TensorView<Rank>>& view) {
    if (view) return input(name, *view);
    *take(1) = kAbsentTensor;
  }

  template <class View>
  void output(const char* name, const View& view) {
    input(name, view);
  }

  template <class Value>
  void option(const char* /*name*/, Value value) {
    *take(1) = word_of(value);
  }

 private:
  [[noreturn]] static void overflow();

  int64_t* take(int count) {
    if (end_ - next_ < count) overflow();
    return std::exchange(next_, next_ + count);
  }

  int64_t* next_;
  const int64_t* end_;
};

// Throws InvalidArgument for anything that is not as planned, and for memory that kernels can't use.
class LaunchChecker {
 public:
  LaunchChecker(const detail::PlanBasis& basis, const Device& device) : next_(basis.words.data()) {
    check_device(basis.device, device);
  }

  template <int Rank>
  void input(const char* name, const TensorView<Rank>& view) {
    if (*next_ != static_cast<int64_t>(view.dtype) ||
        std::memcmp(next_ + 1, view.size.data(), sizeof view.size) != 0) {
      refuse_tensor(name, next_, view);
    }
    next_ += 1 + Rank;
    if (has_zero(view.size)) return;
    const auto address = reinterpret_cast<uintptr_t>(view.data);
    if (address == 0 || (address & (element_bytes(view.dtype) - 1)) != 0 || has_negative(view.stride)) {
      refuse_memory(name, view);
    }
    seen_.at(seen_count_++) = {name, view.data};
  }

  template <int Rank>
  void output(const char* name, const TensorView<Rank>& view) {
    input(name, view);
    if (has_zero(view.size)) return;
    if (has_zero(view.stride)) require_writable(name, view);
    const Seen* first = seen_.data();
    while (first->data != view.data) ++first;
    if (first != &seen_[seen_count_ - 1]) {
      refuse(name, " is written, so it can't be the same memory as ", first->name);
    }
  }

  template <int Rank>
  void input(const char* name, const std::optional<TensorView<Rank>>& view) {
    view ? input(name, *view) : absent(name);
  }

  template <int Rank>
  void output(const char* name, const std::optional<TensorView<Rank>>& view) {
    view ? output(name, *view) : absent(name);
  }

  template <class Value>
  void option(const char* name, Value value) {
    if (*next_ != word_of(value)) refuse_option(name, *next_, value);
    ++next_;
  }

 private:
  struct Seen {
    const char* name;
    const void* data;
  };

  void absent(const char* name) {
    if (*next_++ != kAbsentTensor) refuse_absence(name);
  }

  static void check_device(const Device& planned, const Device& device);
  [[noreturn]] static void refuse_absence(const char* name);

  template <int Rank>
  [[noreturn]] static void refuse_tensor(const char* name, const int64_t* words,
                                         const TensorView<Rank>& view) {
    require(words[0] != kAbsentTensor, "the plan was made without ", name, ", but there is one");
    std::array<int64_t, Rank> size;
    std::memcpy(size.data(), words + 1, sizeof size);
    refuse("the plan was made for ", name, " as ", static_cast<DType>(words[0]), " ", size, ", but it is ",
           view.dtype, " ", view.size);
  }

  template <int Rank>
  [[noreturn]] static void refuse_memory(const char* name, const TensorView<Rank>& view) {
    // A kernel would take a null tensor for an absent one.
    require(view.data != nullptr, name, " has elements, but its data is null");
    require(!has_negative(view.stride), name, " must have no negative stride, but has strides ", view.stride);
    refuse(name, " must start on a multiple of its element size, but starts at ", view.data);
  }

  template <class Value>
  [[noreturn]] static void refuse_option(const char* name, int64_t word, Value value) {
    Value planned;
    std::memcpy(&planned, &word, sizeof planned);
    refuse("the plan was made for ", name, " = ", planned, ", but it is ", value);
  }

  const int64_t* next_;
  std::array<Seen, 24> seen_;  // the tensors so far that have elements
  size_t seen_count_ = 0;
};

}  // namespace hipattn::host
