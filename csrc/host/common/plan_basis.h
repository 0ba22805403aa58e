// Records what a plan was made for, and holds a launch to it.
#pragma once

#include <array>
#include <cstring>
#include <optional>

#include "hipattn/plan.h"
#include "host/common/checks.h"

namespace hipattn::host {

// The device as the requested path sees it, which is the one to plan for. Throws InvalidArgument for a device
// that no plan can serve.
Device device_for_path(const Device& device, KernelPath requested);

// Throws InvalidArgument for anything that is not as planned, and for memory that kernels can't use. Give it
// inputs before outputs. Every call pays for it, so it has no loops over dimensions.
class LaunchChecker {
 public:
  LaunchChecker(const Device& planned, const Device& device);

  template <int Rank>
  void input(const char* name, const TensorView<Rank>& planned, const TensorView<Rank>& view) {
    if (planned.dtype != view.dtype || std::memcmp(&planned.size, &view.size, sizeof view.size) != 0) {
      refuse("the plan was made for ", name, " as ", planned.dtype, " ", planned.size, ", but it is ",
             view.dtype, " ", view.size);
    }
    if (has_zero(view.size)) return;
    // A kernel would take a null tensor for an absent one.
    require(view.data != nullptr, name, " has elements, but its data is null");
    require(!has_negative(view.stride), name, " must have no negative stride, but has strides ", view.stride);
    require((reinterpret_cast<uintptr_t>(view.data) & (element_bytes(view.dtype) - 1)) == 0, name,
            " must start on a multiple of its element size, but starts at ", view.data);
    seen_.at(seen_count_++) = {name, view.data};
  }

  template <int Rank>
  void output(const char* name, const TensorView<Rank>& planned, const TensorView<Rank>& view) {
    input(name, planned, view);
    if (has_zero(view.size)) return;
    if (has_zero(view.stride)) require_writable(name, view);
    const Seen* first = seen_.data();
    while (first->data != view.data) ++first;
    require(first == &seen_[seen_count_ - 1], name, " is written, so it can't be the same memory as ",
            first->name);
  }

  template <class View>
  void input(const char* name, const std::optional<View>& planned, const std::optional<View>& view) {
    if (planned.has_value() != view.has_value()) refuse_presence(name, view.has_value());
    if (view) input(name, *planned, *view);
  }

  template <class View>
  void output(const char* name, const std::optional<View>& planned, const std::optional<View>& view) {
    if (planned.has_value() != view.has_value()) refuse_presence(name, view.has_value());
    if (view) output(name, *planned, *view);
  }

  template <class Value>
  void option(const char* name, const Value& planned, const Value& value) {
    require(planned == value, "the plan was made for ", name, " = ", planned, ", but it is ", value);
  }

 private:
  struct Seen {
    const char* name;
    const void* data;
  };

  [[noreturn]] static void refuse_presence(const char* name, bool is_given);

  std::array<Seen, 26> seen_;  // the tensors so far that have elements
  size_t seen_count_ = 0;
};

}  // namespace hipattn::host
