#include "emulator/fault_trap.h"

#include <mutex>

namespace hipattn::emulator {
namespace {

constexpr int kFaults[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP};

std::mutex traps_mutex;
int live_traps = 0;
struct sigaction previous_actions[NSIG];
thread_local FaultTrap::Handler thread_handler = nullptr;

void on_fault(int number, siginfo_t* fault, void* context) {
  const bool sent_by_a_process = fault->si_code <= 0;
  if (thread_handler != nullptr && !sent_by_a_process) thread_handler(*fault);
  const struct sigaction& previous = previous_actions[number];
  if (previous.sa_handler == SIG_DFL || previous.sa_handler == SIG_IGN) {
    sigaction(number, &previous, nullptr);
    raise(number);
  } else if ((previous.sa_flags & SA_SIGINFO) != 0) {
    previous.sa_sigaction(number, fault, context);
  } else {
    previous.sa_handler(number);
  }
}

}  // namespace

FaultTrap::FaultTrap(Handler handler, char* stack, size_t stack_bytes) {
  stack_t own_stack{};
  own_stack.ss_sp = stack;
  own_stack.ss_size = stack_bytes;
  replaced_stack_ = sigaltstack(&own_stack, &previous_stack_) == 0;
  thread_handler = handler;

  const std::lock_guard lock(traps_mutex);
  if (live_traps++ > 0) return;
  struct sigaction action{};
  action.sa_sigaction = on_fault;
  // A handler that accepts a fault never returns, so the signal must not be blocked meanwhile.
  action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER;
  for (const int number : kFaults) sigaction(number, &action, &previous_actions[number]);
}

FaultTrap::~FaultTrap() {
  thread_handler = nullptr;
  if (replaced_stack_) sigaltstack(&previous_stack_, nullptr);

  const std::lock_guard lock(traps_mutex);
  if (--live_traps > 0) return;
  for (const int number : kFaults) sigaction(number, &previous_actions[number], nullptr);
}

}  // namespace hipattn::emulator
