// One call of a private op: where it runs, and how its tensors reach the C++ API.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>

#include <algorithm>
#include <optional>
#include <string>

#include "hipattn/queue.h"
#include "hipattn/tensor.h"
#include "host/common/checks.h"
#include "torch/common/operand.h"
#include "torch/common/thread_state.h"

namespace hipattn::ops {

// Holds the tensors' device, and the queue for it: torch's current stream, or this thread's emulator.
class Call {
 public:
  // `op` is the public name. `first` is the tensor whose device the others must share.
  Call(const char* op, const char* first_name, const at::Tensor& first);
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  // The queue's, with its tuned choices.
  const Device& device() const { return *device_; }

  // Checks the device, the number of dimensions, and that kernels take the type.
  template <int Rank>
  TensorView<Rank> view(const char* name, const at::Tensor& tensor) const {
    host::require(tensor.dim() == Rank, name, " must have ", Rank, " dimensions, but has ", tensor.sizes());
    TensorView<Rank> view{data_of(name, tensor), dtype_of(name, tensor), {}, {}};
    std::copy_n(tensor.sizes().begin(), Rank, view.size.begin());
    std::copy_n(tensor.strides().begin(), Rank, view.stride.begin());
    return view;
  }

  template <int Rank>
  std::optional<TensorView<Rank>> view(const char* name, const OptionalTensor& tensor) const {
    return tensor ? std::optional(view<Rank>(name, *tensor)) : std::nullopt;
  }

  // Checks the device and the storage alone, for memory that a view must read as another type.
  void* data_of(const char* name, const at::Tensor& tensor) const;

  // A view with the stride 0 in each dimension that `tensor` lacks or has only once.
  template <int Rank>
  TensorView<Rank> broadcast_view(const char* name, const at::Tensor& tensor,
                                  const std::array<int64_t, Rank>& size) const {
    TensorView<Rank> view{data_of(name, tensor), dtype_of(name, tensor), size, {}};
    broadcast_strides(name, tensor, size, view.stride.data());
    return view;
  }

  // Under the emulator, outputs and workspace start as NaN, so that an element left unwritten shows.
  at::Tensor output(at::IntArrayRef size, at::ScalarType type) const;
  at::Tensor output(at::IntArrayRef size, at::IntArrayRef stride, at::ScalarType type) const;

  // Inside `hipattn.explain`, an op records its plan and returns its outputs unwritten.
  static bool explaining() { return thread_state().record_plan != nullptr; }

  // Plans and launches, or explains. Takes an op's plan_*, explain_* and launch_* functions.
  template <class Params, class Plan, class Explain, class LaunchAll>
  void run(const Params& params, KernelPath path, Plan plan, Explain explain, LaunchAll launch) const {
    if (explaining()) return thread_state().record_plan(op_, device(), explain(params, device(), path));
    const auto planned = plan(params, device(), path);
    if (planned.workspace_bytes == 0) return launch(params, planned, nullptr, *queue_);
    // It may be freed right after the launch: torch's allocator reuses memory in the order of the stream.
    launch(params, planned, output({planned.workspace_bytes}, at::kByte).mutable_data_ptr(), *queue_);
  }

 private:
  static DType dtype_of(const char* name, const at::Tensor& tensor);
  static void broadcast_strides(const char* name, const at::Tensor& tensor, at::IntArrayRef size,
                                int64_t* stride);
  at::Tensor poisoned(at::Tensor output) const;

  const char* op_;
  const char* first_name_;
  const at::Tensor& first_;
  c10::OptionalDeviceGuard guard_;
  std::optional<GpuQueue> gpu_queue_;
  Queue* queue_ = nullptr;
  const Device* device_ = nullptr;
};

}  // namespace hipattn::ops
