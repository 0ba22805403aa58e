// A stack, and the place where its code stopped.
#pragma once

#include <cstddef>

#if defined(__x86_64__) && !defined(HIPATTN_USE_UCONTEXT)
#define HIPATTN_DIRECT_SWITCH 1
extern "C" __attribute__((visibility("hidden"))) void hipattn_switch_stack(void** save, void* resume);
#else
#define HIPATTN_DIRECT_SWITCH 0
#include <ucontext.h>
#endif

#if __has_include(<sanitizer/asan_interface.h>)
#include <sanitizer/asan_interface.h>
#endif

#if defined(__SANITIZE_ADDRESS__)
#define HIPATTN_ADDRESS_SANITIZER 1
#elif defined(__has_feature)
#if __has_feature(address_sanitizer)
#define HIPATTN_ADDRESS_SANITIZER 1
#endif
#endif

namespace hipattn::emulator {

// Until it is prepared, a Fiber stands for whichever thread switches away from it.
class Fiber {
 public:
  Fiber() = default;
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;

  // The first switch to this fiber calls `entry(argument)`, which must never return.
  void prepare(char* stack, size_t bytes, void (*entry)(void*), void* argument);

  // Stops this fiber, which must be the one running.
  void switch_to(Fiber& next) {
#ifdef HIPATTN_ADDRESS_SANITIZER
    next.previous_ = this;
    __sanitizer_start_switch_fiber(&fake_stack_, next.stack_, next.stack_bytes_);
#endif
#if HIPATTN_DIRECT_SWITCH
    hipattn_switch_stack(&stack_pointer_, next.stack_pointer_);
#else
    swapcontext(&context_, &next.context_);
#endif
    arrive();
  }

 private:
  static void begin(Fiber* fiber);

  void arrive() {
#ifdef HIPATTN_ADDRESS_SANITIZER
    __sanitizer_finish_switch_fiber(fake_stack_, &previous_->stack_, &previous_->stack_bytes_);
#endif
  }

#if HIPATTN_DIRECT_SWITCH
  void* stack_pointer_ = nullptr;
#else
  ucontext_t context_{};
#endif
  void (*entry_)(void*) = nullptr;
  void* argument_ = nullptr;
#ifdef HIPATTN_ADDRESS_SANITIZER
  const void* stack_ = nullptr;
  size_t stack_bytes_ = 0;
  void* fake_stack_ = nullptr;
  Fiber* previous_ = nullptr;
#endif
};

}  // namespace hipattn::emulator
