// What lets warpgroups take different roles on Hopper: barriers for part of a workgroup, and moving
// registers.
#pragma once

#include "hip/arch/lanes.h"

namespace hipattn::kernels {

// In LDS. A phase ends when `arrivals` have come, and the next one starts.
class Mbarrier {
 public:
  HIPATTN_DEVICE explicit Mbarrier(const void* lds) : address_(lds_address(lds)) {}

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

  // Counts once for each lane. It takes no longer, and racecheck can then tell that every lane's reads are
  // done.
  HIPATTN_DEVICE void arrive_each() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address_) : "memory");
  }

  // Holds the phase open until this thread's copies so far have landed.
  HIPATTN_DEVICE void expect_copies() const {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(address_) : "memory");
  }

  // Holds the phase open until the TMA has brought this many bytes.
  HIPATTN_DEVICE void expect_bytes(uint32_t bytes) const {
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(address_), "r"(bytes) : "memory");
  }

  // Has the TMA copy the box at these coordinates of the tensor that `map`, a kernel argument, describes.
  HIPATTN_DEVICE void copy_box(void* lds, const void* map, int x, int y, int z, int w) const {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
        "[%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(lds_address(lds)),
        "l"(map), "r"(x), "r"(y), "r"(z), "r"(w), "r"(address_)
        : "memory");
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

HIPATTN_DEVICE void prefetch_map(const void* map) { asm volatile("prefetch.tensormap [%0];" ::"l"(map)); }

HIPATTN_DEVICE int64_t value_in_lane(int64_t own, int lane) { return __shfl_sync(kAllLanes, own, lane); }

// True in one lane of the wave.
HIPATTN_DEVICE bool is_elected() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
  return elected != 0;
}

// Barriers 1 to 15, on which `Threads` meet. Those that only arrive don't wait.
template <int Threads>
HIPATTN_DEVICE void named_barrier_sync(int barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(Threads) : "memory");
}
template <int Threads>
HIPATTN_DEVICE void named_barrier_arrive(int barrier) {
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

// The compiler knows that every lane has the same result.
HIPATTN_DEVICE int least_in_wave(int value) { return __reduce_min_sync(kAllLanes, value); }

HIPATTN_DEVICE unsigned block_count() { return gridDim.x; }

}  // namespace hipattn::kernels
