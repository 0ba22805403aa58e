// What `kernel_path`, `emulate`, `explain` and `tune` set for the calling thread.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "hipattn/error.h"
#include "hipattn/plan.h"
#include "hipattn/queue.h"

namespace hipattn::ops {

struct ThreadState {
  KernelPath path = KernelPath::automatic;
  std::shared_ptr<Queue> emulator;  // runs the kernels of CPU tensors
  // While it is set, ops call it and launch nothing.
  std::function<void(const char* op, const Device&, const Explanation&)> record_plan;
  std::optional<Device> trial;  // plans read this in place of the device with its saved choices
};

inline ThreadState& thread_state() {
  static thread_local ThreadState state;
  return state;
}

inline KernelPath path_named(std::string_view name) {
  for (const KernelPath path : {KernelPath::automatic, KernelPath::matrix, KernelPath::scalar,
                                KernelPath::rocwmma, KernelPath::portable}) {
    if (name == name_of(path)) return path;
  }
  throw InvalidArgument("path must be 'auto', 'portable', 'matrix', 'scalar' or 'rocwmma', but is '" +
                        std::string(name) + "'");
}

}  // namespace hipattn::ops
