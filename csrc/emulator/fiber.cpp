#include "emulator/fiber.h"

#include <cstdint>
#include <cstring>

#if HIPATTN_DIRECT_SWITCH
// swapcontext makes a system call for the signal mask, which costs far more than the switch itself.
extern "C" __attribute__((visibility("hidden"))) void hipattn_enter_stack();
asm(R"(
  .pushsection .text
  .p2align 4
  .globl hipattn_switch_stack, hipattn_enter_stack
  .hidden hipattn_switch_stack, hipattn_enter_stack
  .type hipattn_switch_stack, @function
hipattn_switch_stack:
  .irp saved, rbp, rbx, r12, r13, r14, r15
  pushq %\saved
  .endr
  movq %rsp, (%rdi)
  movq %rsi, %rsp
  .irp saved, r15, r14, r13, r12, rbx, rbp
  popq %\saved
  .endr
  ret
  .size hipattn_switch_stack, . - hipattn_switch_stack

  .type hipattn_enter_stack, @function
hipattn_enter_stack:
  movq %r12, %rdi
  jmp *%rbx
  .size hipattn_enter_stack, . - hipattn_enter_stack
  .popsection
)");
#endif

namespace hipattn::emulator {

void Fiber::begin(Fiber* fiber) {
  fiber->arrive();
  fiber->entry_(fiber->argument_);
}

void Fiber::prepare(char* stack, size_t bytes, void (*entry)(void*), void* argument) {
  entry_ = entry;
  argument_ = argument;
#ifdef HIPATTN_ADDRESS_SANITIZER
  stack_ = stack;
  stack_bytes_ = bytes;
#endif
#if HIPATTN_DIRECT_SWITCH
  // What hipattn_switch_stack pops. `begin` then finds the stack as a call would have left it.
  struct Frame {
    void *r15, *r14, *r13;
    Fiber* r12;
    void (*rbx)(Fiber*);
    void* rbp;
    void (*resume)();
    void* no_caller;
  };
  const Frame frame = {nullptr, nullptr, nullptr, this, begin, nullptr, hipattn_enter_stack, nullptr};
  stack_pointer_ = std::memcpy(stack + bytes - sizeof frame, &frame, sizeof frame);
#else
  // makecontext passes only ints.
  void (*const begin_from_halves)(unsigned, unsigned) = [](unsigned high, unsigned low) {
    begin(reinterpret_cast<Fiber*>(static_cast<uintptr_t>(uint64_t{high} << 32 | low)));
  };
  const uint64_t address = reinterpret_cast<uintptr_t>(this);
  getcontext(&context_);
  context_.uc_stack.ss_sp = stack;
  context_.uc_stack.ss_size = bytes;
  makecontext(&context_, reinterpret_cast<void (*)()>(begin_from_halves), 2,
              static_cast<unsigned>(address >> 32), static_cast<unsigned>(address));
#endif
}

}  // namespace hipattn::emulator
