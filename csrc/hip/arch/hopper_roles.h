// What lets groups of four warps take different roles on Hopper: barriers for part of a block, and moving
// registers.
#pragma once

#include "hip/arch/lanes.h"

namespace hipattn::kernels {

// In LDS. A phase ends when `arrivals` have come, and the next one starts.
class PhaseBarrier {
 public:
  HIPATTN_DEVICE explicit PhaseBarrier(const void* lds) : address_(lds_address(lds)) {}

  HIPATTN_DEVICE void initialize(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address_), "r"(arrivals) : "memory");
  }

  // Counts once for the whole wave.
  HIPATTN_DEVICE void arrive() const {
    wave_sync();
    asm volatile(
        "{ .reg .pred p; elect.sync _|p, 0xffffffff; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(
            address_)
        : "memory");
  }

  // Holds the phase open until this thread's copies so far have landed.
  HIPATTN_DEVICE void expect_copies() const {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(address_) : "memory");
  }

  // For the latest phase of this parity. The phase before the first counts as odd, and ended.
  HIPATTN_DEVICE void wait(uint32_t parity) const {
    asm volatile(
        "{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; }" ::"r"(
            address_),
        "r"(parity)
        : "memory");
  }

 private:
  uint32_t address_;
};

// Barriers 1 to 15, on which `Threads` meet. Those that only arrive don't wait.
template <int Threads>
HIPATTN_DEVICE void wait_at(int barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(Threads) : "memory");
}
template <int Threads>
HIPATTN_DEVICE void arrive_at(int barrier) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "n"(Threads) : "memory");
}

template <int Registers>
HIPATTN_DEVICE void lower_registers_to() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}
template <int Registers>
HIPATTN_DEVICE void raise_registers_to() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

HIPATTN_DEVICE unsigned block_count() { return gridDim.x; }

HIPATTN_DEVICE void fail_launch() { __trap(); }

}  // namespace hipattn::kernels
