// How a pipeline on CDNA fixes the order of its instructions. None of this changes a result.
#pragma once

#include "hip/arch/lanes.h"

namespace hipattn::kernels {

// Calls `visit(slot)` from `First` up to `End`. A pragma would give up on a loop whose body is large until
// the slot is known.
template <int First, int End, class Visit>
HIPATTN_DEVICE void for_each_slot(const Visit& visit) {
#if defined(__HIPCC__) || HIPATTN_NVIDIA
  if constexpr (End - First == 1) {
    visit(First);
  } else if constexpr (End > First) {
    for_each_slot<First, (First + End) / 2>(visit);
    for_each_slot<(First + End) / 2, End>(visit);
  }
#else
  for (int slot = First; slot < End; ++slot) visit(slot);
#endif
}

// The compiler's scheduler moves nothing across this.
HIPATTN_DEVICE void end_slot() {
#if defined(HIPATTN_MFMA)
  __builtin_amdgcn_sched_barrier(0);
#endif
}

// From 0 to 3. Of a SIMD's wavefronts that are ready, the one with the highest issues, and then the oldest.
template <int Priority>
HIPATTN_DEVICE void set_priority() {
#if defined(HIPATTN_MFMA)
  __builtin_amdgcn_s_setprio(Priority);
#endif
}

// For a value that is the same in the whole wavefront, which must call this. The compiler then keeps it, and
// what follows from it, in SGPRs, even where it could not have proved that.
template <class Value>
HIPATTN_DEVICE Value uniform(const Value& value) {
#if defined(HIPATTN_MFMA) && defined(__HIPCC__)
  struct {
    int word[sizeof(Value) / 4];
  } copy = bit_cast<decltype(copy)>(value);
  HIPATTN_UNROLL
  for (int& word : copy.word) word = __builtin_amdgcn_readfirstlane(word);
  return bit_cast<Value>(copy);
#else
  return value;
#endif
}

// Has `value` computed by this point. The compiler would else move its arithmetic past a branch to its use.
template <class Word>
HIPATTN_DEVICE void pin([[maybe_unused]] Word value) {
#if defined(HIPATTN_MFMA) && defined(__HIPCC__)
  asm volatile("" ::"v"(value));
#endif
}

}  // namespace hipattn::kernels
