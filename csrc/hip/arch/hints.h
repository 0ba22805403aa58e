// Hints to the compiler. None changes a result.
#pragma once

#include "hip/arch/target.h"

// Moves the branch's code out of the way of a hot loop.
#define HIPATTN_RARELY(condition) __builtin_expect(condition, 0)

namespace hipattn::kernels {

// AMD's scheduler moves nothing across this, which bounds how many loads hold registers at once.
HIPATTN_DEVICE void end_batch_of_loads() {
#if !HIPATTN_NVIDIA
  __builtin_amdgcn_sched_barrier(0);
#endif
}

// For a part of the kernel's arguments that rare or late code reads. AMD's compiler then loads its fields
// where they are used. Held from the start, they would spill from the SGPRs.
template <class Args>
HIPATTN_DEVICE const Args& reread(const Args& kernel_arguments) {
#if defined(__HIPCC__) && HIPATTN_DEVICE_PASS
  auto* constant = (const __attribute__((address_space(4))) Args*)&kernel_arguments;
  asm volatile("" : "+s"(constant));
  return *(const Args*)constant;  // only these casts change an address space
#else
  return kernel_arguments;
#endif
}

// For a part of the kernel's arguments that a hot loop reads. AMD's compiler would load it again, and wait,
// after each barrier. NVIDIA's instructions read it in place.
#if HIPATTN_NVIDIA
template <class Value>
using HotArgument = const Value&;
#else
template <class Value>
using HotArgument = const Value;
#endif

// Makes this the first use of a word that was loaded earlier. AMD's compiler then waits for the load here,
// and neither repacks the word as soon as it is loaded nor waits again on paths that it can't rule out.
HIPATTN_DEVICE void await_load([[maybe_unused]] uint32_t& word) {
#if defined(__HIPCC__) && HIPATTN_DEVICE_PASS
  asm volatile("" : "+v"(word));
#endif
}

// For the way into a loop, when no load is in flight. Before clang 22, CDNA's compiler can't rule one out,
// and would wait in every round, for the loads that the round has just started.
HIPATTN_DEVICE void await_all_loads() {
#if defined(HIPATTN_MFMA) && defined(__HIPCC__)
  constexpr int kOnlyVmcntIsZero = 0x0f70;
  __builtin_amdgcn_s_waitcnt(kOnlyVmcntIsZero);
#endif
}

// For a value that nothing reads. It takes no instruction on AMD, and unlike an unset variable it holds no
// VGPR before this point.
HIPATTN_DEVICE float any_value() {
  float value = 0;
#if defined(__HIPCC__) && HIPATTN_DEVICE_PASS
  asm volatile("" : "=v"(value));
#endif
  return value;
}

// Keeps CDNA's compiler from pairing the arithmetic that made `value` into a packed instruction, which
// can't take a magnitude for free.
HIPATTN_DEVICE float unpaired(float value) {
#if defined(HIPATTN_MFMA) && defined(__HIPCC__)
  asm("" : "+v"(value));
#endif
  return value;
}

// Keeps CDNA's compiler from narrowing the arithmetic on a small number to 16-bit instructions, which are no
// faster, and which the instruction emulator can't run on the upper VGPRs.
HIPATTN_DEVICE uint32_t whole_word(uint32_t value) {
#if defined(HIPATTN_MFMA) && defined(__HIPCC__)
  asm("" : "+v"(value));
#endif
  return value;
}

}  // namespace hipattn::kernels
