// Hands steps of the depth from the producer warpgroups, which take turns, to the consumer warpgroups. Unlike
// a Ring, it learns its length at run time. Every thread has its own copy, and counts the stages itself.
#pragma once

#include "hopper/common/ring.h"
#include "hopper/conv1x1/tiles.h"

namespace hipattn::kernels {

class GemmStages {
 public:
  static constexpr int kBarrierBytes = 16 * kMostGemmStages;

  HIPATTN_DEVICE GemmStages(char* barriers, int count) : barriers_(barriers), count_(count) {}

  // By the whole workgroup.
  HIPATTN_DEVICE void initialize() const {
    const int stage = wave_index();
    if (stage < kMostGemmStages && lane_index() == 0) {
      filled(stage).initialize(kGroupWaves);
      drained(stage).initialize(kConsumerGroups * kGroupThreads);
    }
    workgroup_sync();
  }

  // Waits for an empty stage and calls `load(stage)`. The stage is filled when its copies land.
  template <class Load>
  HIPATTN_DEVICE void fill(const Load& load) const {
    drained(stage_).wait(parity_ ^ 1U);
    load(stage_);
    filled(stage_).expect_copies();
    filled(stage_).arrive();
  }

  template <class Use>
  HIPATTN_DEVICE void drain(const Use& use) const {
    filled(stage_).wait(parity_);
    use(stage_);
    drained(stage_).arrive_each();
  }

  HIPATTN_DEVICE void advance() {
    const bool wraps = stage_ == count_ - 1;
    stage_ = wraps ? 0 : stage_ + 1;
    parity_ ^= wraps ? 1U : 0U;
  }

 private:
  HIPATTN_DEVICE PhaseBarrier filled(int stage) const { return PhaseBarrier(barriers_ + 16 * stage); }
  HIPATTN_DEVICE PhaseBarrier drained(int stage) const { return PhaseBarrier(barriers_ + 16 * stage + 8); }

  char* barriers_;
  int count_;
  int stage_ = 0;
  uint32_t parity_ = 0;
};

}  // namespace hipattn::kernels
