// Hands tiles from a workgroup's first warpgroup, which only loads, to its other groups, which only compute.
#pragma once

#include "hopper/arch/memory.h"
#include "hopper/arch/warp_specialization.h"
#include "hopper/attention/tiles.h"
#include "hopper/common/warpgroup_product.h"

namespace hipattn::kernels {

inline constexpr int kConsumerGroups = 2;
static_assert(kHopperThreads == (1 + kConsumerGroups) * kGroupThreads);

// `Stages` slots of `Bytes`, each with two barriers. Every thread has its own copy, and counts the slots
// itself. `FillingWaves` of the producer warpgroup work on a slot.
template <int Bytes, int Stages, int FillingWaves = kGroupWaves>
class Ring {
 public:
  static constexpr int kBytes = Stages * Bytes;
  static constexpr int kBarrierBytes = Stages * 16;

  HIPATTN_DEVICE Ring(char* slots, char* barriers) : slots_(slots), barriers_(barriers) {}

  // Lies after `before`.
  template <class Other>
  HIPATTN_DEVICE static Ring after(const Other& before) {
    return {before.slots() + Other::kBytes, before.barriers() + Other::kBarrierBytes};
  }
  HIPATTN_DEVICE char* slots() const { return slots_; }
  HIPATTN_DEVICE char* barriers() const { return barriers_; }

  // By one thread, before a barrier for the whole workgroup.
  HIPATTN_DEVICE void initialize(int consumer_groups) const {
    HIPATTN_UNROLL
    for (int stage = 0; stage < Stages; ++stage) {
      filled(stage).initialize(FillingWaves);
      drained(stage).initialize(consumer_groups * kGroupThreads);
    }
  }

  // Waits for an empty slot and calls `begin_loads(slot)`. The slot is filled when they land.
  template <class Loads>
  HIPATTN_DEVICE void fill(const Loads& begin_loads) {
    drained(stage_).wait(parity_ ^ 1U);
    begin_loads(slots_ + stage_ * Bytes);
    filled(stage_).expect_copies();
    filled(stage_).arrive();
    advance();
  }

  // Within `fill`, for copies that tell the barrier themselves.
  HIPATTN_DEVICE PhaseBarrier filling() const { return filled(stage_); }

  // Leaves a slot for other waves to fill.
  HIPATTN_DEVICE void skip() { advance(); }

  // Call acquire_for_wgmma before a product reads the slot.
  HIPATTN_DEVICE char* await() const {
    filled(stage_).wait(parity_);
    return slots_ + stage_ * Bytes;
  }

  // Keeps the arithmetic that makes `sums` ahead of a later wait for wgmma, so that the two overlap. The
  // assembler hoists such a wait over all arithmetic, but not over a loop: so this waits again for the slot
  // in hand.
  template <class Sums>
  HIPATTN_DEVICE void finish_before_waiting(Sums& sums) const {
    sums.for_each([](float& sum, int, int) HIPATTN_LAMBDA { pin(sum); });
    await();
  }

  HIPATTN_DEVICE void release() {
    drained(stage_).arrive_each();
    advance();
  }

  // Gives back a slot unread.
  HIPATTN_DEVICE void pass() {
    await();
    release();
  }

 private:
  HIPATTN_DEVICE PhaseBarrier filled(int stage) const { return PhaseBarrier(barriers_ + 16 * stage); }
  HIPATTN_DEVICE PhaseBarrier drained(int stage) const { return PhaseBarrier(barriers_ + 16 * stage + 8); }

  HIPATTN_DEVICE void advance() {
    const bool wraps = stage_ == Stages - 1;
    stage_ = wraps ? 0 : stage_ + 1;
    parity_ ^= wraps ? 1U : 0U;
  }

  char* slots_;
  char* barriers_;
  int stage_ = 0;
  uint32_t parity_ = 0;
};

// Makes the two consumer warpgroups issue their products in turn, so that one's run during the other's
// softmax.
class Turns {
 public:
  HIPATTN_DEVICE explicit Turns(int group) : group_(group) {
    if (group == 1) pass();
  }
  HIPATTN_DEVICE void take() const { wait_at<2 * kGroupThreads>(1 + group_); }
  HIPATTN_DEVICE void pass() const { arrive_at<2 * kGroupThreads>(2 - group_); }

 private:
  int group_;
};

// Runs `load()` in the first group, and `compute(wave)` in the others, whose waves count from 0.
template <int ProducerRegisters, int Groups = kConsumerGroups, class Load, class Compute, class... Rings>
HIPATTN_DEVICE void specialize_warps(const Load& load, const Compute& compute, const Rings&... rings) {
  constexpr int kAtLaunch =
      65536 / ((1 + Groups) * kGroupThreads) / 8 * 8;  // a thread's share of the registers
  if (thread_index() == 0) {
    (rings.initialize(Groups), ...);
    publish_to_bulk_copies();
  }
  workgroup_sync();
  const int wave = wave_index();
  if (wave < kGroupWaves) {
    lower_registers_to<ProducerRegisters>();
    load();
    wait_for_copies();
  } else {
    raise_registers_to<kAtLaunch + (kAtLaunch - ProducerRegisters) / Groups>();
    compute(wave - kGroupWaves);
  }
}

}  // namespace hipattn::kernels
