// Turns a kernel's hardware faults into calls, so that they can end the launch and not the process.
#pragma once

#include <csignal>
#include <cstddef>

namespace hipattn::emulator {

// While one lives, the faults of its thread go first to `handler`, on `stack`. A handler that returns
// declines the fault, which then goes where it would have gone without the trap.
class FaultTrap {
 public:
  using Handler = void (*)(const siginfo_t& fault);

  FaultTrap(Handler handler, char* stack, size_t stack_bytes);
  FaultTrap(const FaultTrap&) = delete;
  FaultTrap& operator=(const FaultTrap&) = delete;
  ~FaultTrap();

 private:
  stack_t previous_stack_{};
  bool replaced_stack_ = false;
};

}  // namespace hipattn::emulator
