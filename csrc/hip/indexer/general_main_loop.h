// The main loop for q of any type and layout: it streams the tokens that see a tile past a wave's keys.
//
//   loop.begin(seers);   // starts to load the first step
//   loop.publish();      // the whole workgroup may now read it
//   loop.run(seers, wave_seers, keys, sums, store);
//
// `seers` spans the tokens that see any of the workgroup's keys, and `wave_seers` the wave's. `store()` takes
// the finished sums of each token in turn.
#pragma once

#include "hip/indexer/query_stages.h"

namespace hipattn::kernels {

template <class Shape>
class PlainTokenLoop {
  using Step = IndexerStep<Shape>;
  static constexpr int kStagesAt = Shape::kTiles.stages_at();

 public:
  HIPATTN_DEVICE PlainTokenLoop(const IndexerScoresArgs& args, int batch, int first_token, int tokens,
                                char* lds)
      : args_(args), tokens_(tokens), queries_(args, batch, first_token, lds + kStagesAt) {}

  HIPATTN_DEVICE void begin(TokenSpan seers) {
    if (!queries_stay_) queries_.begin(stage_, Step{seers.start});
  }

  HIPATTN_DEVICE void publish() {
    if (queries_stay_) return;
    queries_.finish(stage_);
    workgroup_sync();
  }

  template <class Keys, class Sums, class Store>
  HIPATTN_DEVICE void run(TokenSpan seers, TokenSpan wave_seers, const Keys& wave_keys, Sums& sums,
                          const Store& store) {
    int steps = 0;
    queries_.await_loads();
    HIPATTN_NO_UNROLL
    for (Step step{seers.start};;) {
      const Step next = step.next(args_);
      if (next.token < seers.end && !queries_stay_) queries_.begin(stage_ ^ 1, next);

      if (step.slice == 0 || Shape::kSlices == 1) sums.clear_dots();
      if (wave_seers.holds(step.token)) {
        wave_keys.with_slice(step.slice, [&](const auto& keys)
                                             HIPATTN_LAMBDA { sums.multiply(keys, queries_.heads(stage_)); });
        if (next.slice == 0) sums.add_heads(queries_.weights(stage_));
      }
      queries_.await_loads();
      if (next.token != step.token) store();

      stage_ ^= 1;
      ++steps;
      if (next.token == seers.end) break;
      publish();
      step = next;
    }
    // In decode the stages hold all of q, and from here on each wave runs by itself.
    queries_stay_ = tokens_ == 1 && steps <= 2;
    if (queries_stay_) stage_ = 0;
  }

 private:
  const IndexerScoresArgs& args_;
  int tokens_;
  QueryStages<Shape> queries_;
  int stage_ = 0;
  bool queries_stay_ = false;
};

}  // namespace hipattn::kernels
