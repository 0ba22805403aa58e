// Where kernels run: a GPU's stream, or the lane emulator.
#pragma once

#include <string>
#include <vector>

#include "hipattn/device.h"
#include "hipattn/plan.h"

namespace hipattn {

class Queue {
 public:
  virtual ~Queue() = default;
  virtual const Device& device() const = 0;

  // Internal: the ops' launch functions call these.
  // Throws now the DeviceError that would keep this launch from starting.
  virtual void prepare(const Launch& /*launch*/) {}
  // `args` points to the body's `Args`. A launch of no workgroups does nothing. Throws DeviceError.
  virtual void launch(const Launch& launch, const void* args) = 0;
};

// A HIP or CUDA stream of the device `index`, which must be the calling thread's current device.
class GpuQueue final : public Queue {
 public:
  // Throws DeviceError if this build has no code for the device.
  GpuQueue(int index, void* stream);
  const Device& device() const override { return *device_; }
  void prepare(const Launch& launch) override;
  void launch(const Launch& launch, const void* args) override;

 private:
  int index_;
  void* stream_;
  const Device* device_;
};

// The GPU targets that this build holds code for.
std::vector<std::string> built_targets();

}  // namespace hipattn
