// Hands tiles from a workgroup's first warpgroup, which only loads, to its other groups, which only compute.
#pragma once

#include "hopper/arch/memory.h"
#include "hopper/arch/warp_specialization.h"
#include "hopper/attention/tiles.h"
#include "hopper/common/warpgroup_product.h"

namespace hipattn::kernels {

inline constexpr int kConsumerGroups = 2;
static_assert(kHopperThreads == (1 + kConsumerGroups) * kGroupThreads);

// The full and the empty barrier of each stage, and the stage in hand. Every thread has its own copy, and
// counts the stages itself.
class StageBarriers {
 public:
  static constexpr int kStageBytes = 16;

  HIPATTN_DEVICE StageBarriers(char* barriers, int stages) : barriers_(barriers), stages_(stages) {}

  // By one thread, before a barrier for the whole workgroup.
  HIPATTN_DEVICE void initialize_stage(int stage, int filling_waves, int consumer_groups) const {
    full(stage).initialize(filling_waves);
    empty(stage).initialize(consumer_groups * kGroupThreads);
  }

  // Waits for the stage to be empty and calls `begin_loads(stage)`. It is full when they land.
  template <class Loads>
  HIPATTN_DEVICE void fill_stage(const Loads& begin_loads) const {
    empty(stage_).wait(parity_ ^ 1U);
    begin_loads(stage_);
    full(stage_).expect_copies();
    full(stage_).arrive();
  }

  // While filling, for copies that tell the barrier themselves.
  HIPATTN_DEVICE Mbarrier filling() const { return full(stage_); }

  // Call fence_async_proxy before a product reads the stage.
  HIPATTN_DEVICE int await_stage() const {
    full(stage_).wait(parity_);
    return stage_;
  }

  HIPATTN_DEVICE void release() {
    empty(stage_).arrive_each();
    advance();
  }

  // Gives back a stage unread.
  HIPATTN_DEVICE void pass() {
    await_stage();
    release();
  }

  HIPATTN_DEVICE void advance() {
    const bool wraps = stage_ == stages_ - 1;
    stage_ = wraps ? 0 : stage_ + 1;
    parity_ ^= wraps ? 1U : 0U;
  }

  HIPATTN_DEVICE char* barriers() const { return barriers_; }

 private:
  HIPATTN_DEVICE Mbarrier full(int stage) const { return Mbarrier(barriers_ + kStageBytes * stage); }
  HIPATTN_DEVICE Mbarrier empty(int stage) const { return Mbarrier(barriers_ + kStageBytes * stage + 8); }

  char* barriers_;
  int stages_;
  int stage_ = 0;
  uint32_t parity_ = 0;
};

// A slot of `Bytes` for each stage. `FillingWaves` of the producer warpgroup work on a slot.
template <int Bytes, int Stages, int FillingWaves = kGroupWaves>
class Ring : public StageBarriers {
 public:
  static constexpr int kBytes = Stages * Bytes;
  static constexpr int kBarrierBytes = Stages * kStageBytes;

  HIPATTN_DEVICE Ring(char* slots, char* barriers) : StageBarriers(barriers, Stages), slots_(slots) {}

  // Lies after `before`.
  template <class Other>
  HIPATTN_DEVICE static Ring after(const Other& before) {
    return {before.slots() + Other::kBytes, before.barriers() + Other::kBarrierBytes};
  }
  HIPATTN_DEVICE char* slots() const { return slots_; }

  HIPATTN_DEVICE void initialize(int consumer_groups) const {
    HIPATTN_UNROLL
    for (int stage = 0; stage < Stages; ++stage) initialize_stage(stage, FillingWaves, consumer_groups);
  }

  // These two give the stage's slot.
  template <class Loads>
  HIPATTN_DEVICE void fill(const Loads& begin_loads) {
    fill_stage([&](int stage) HIPATTN_LAMBDA { begin_loads(slots_ + stage * Bytes); });
    advance();
  }
  HIPATTN_DEVICE char* await() const { return slots_ + await_stage() * Bytes; }

  // Keeps the arithmetic that makes `sums` ahead of a later wait for wgmma, so that the two overlap. The
  // assembler hoists such a wait over all arithmetic, but not over a loop: so this waits again for the slot
  // in hand.
  template <class Sums>
  HIPATTN_DEVICE void finish_before_waiting(Sums& sums) const {
    sums.for_each([](float& sum, int, int) HIPATTN_LAMBDA { pin(sum); });
    await();
  }

 private:
  char* slots_;
};

// Makes the two consumer warpgroups issue their products in turn, so that one's run during the other's
// softmax.
class PingPong {
 public:
  HIPATTN_DEVICE explicit PingPong(int group) : group_(group) {
    if (group == 1) pass();
  }
  HIPATTN_DEVICE void take() const { named_barrier_sync<2 * kGroupThreads>(1 + group_); }
  HIPATTN_DEVICE void pass() const { named_barrier_arrive<2 * kGroupThreads>(2 - group_); }

 private:
  int group_;
};

// Runs `load()` in the first group, and `compute(wave)` in the others, whose waves count from 0.
template <int ProducerRegisters, int Groups = kConsumerGroups, class Load, class Compute, class... Rings>
HIPATTN_DEVICE void specialize_warps(const Load& load, const Compute& compute, const Rings&... rings) {
  // A thread's share of the registers.
  constexpr int kAtLaunch = 65536 / ((1 + Groups) * kGroupThreads) / 8 * 8;
  if (thread_index() == 0) {
    (rings.initialize(Groups), ...);
    fence_async_proxy();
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
