// The main loop for q of any type and layout: it streams the tokens that see a tile past a wavefront's keys.
//
//   loop.begin(tokens);   // starts to load the first step
//   loop.finish();      // the whole workgroup may now read it
//   loop.run(tokens, wave_tokens, keys, sums, store);
//
// `tokens` spans the tokens that see any of the workgroup's keys, and `wave_tokens` the wavefront's.
// `store()` takes the finished sums of each token in turn.
#pragma once

#include "hip/indexer/query_stages.h"

namespace hipattn::kernels {

template <class Traits>
class GeneralMainLoop {
  using Step = IndexerStep<Traits>;
  static constexpr int kStagesAt = Traits::kTiles.stages_at();

 public:
  HIPATTN_DEVICE GeneralMainLoop(const IndexerScoresArgs& args, int batch, int first_token, int tokens,
                                 char* lds)
      : args_(args), tokens_(tokens), queries_(args, batch, first_token, lds + kStagesAt) {}

  HIPATTN_DEVICE void begin(IndexRange tokens) {
    if (!q_is_resident_) queries_.begin(stage_, Step{tokens.start});
  }

  HIPATTN_DEVICE void finish() {
    if (q_is_resident_) return;
    queries_.finish(stage_);
    workgroup_sync();
  }

  template <class Keys, class Sums, class Store>
  HIPATTN_DEVICE void run(IndexRange tokens, IndexRange wave_tokens, const Keys& wave_keys, Sums& sums,
                          const Store& store) {
    int steps = 0;
    queries_.await_loads();
    HIPATTN_NO_UNROLL
    for (Step step{tokens.start};;) {
      const Step next = step.next(args_);
      if (next.token < tokens.end && !q_is_resident_) queries_.begin(stage_ ^ 1, next);

      if (step.slice == 0 || Traits::kSlices == 1) sums.clear_dots();
      if (wave_tokens.holds(step.token)) {
        wave_keys.with_slice(step.slice, [&](const auto& keys)
                                             HIPATTN_LAMBDA { sums.multiply(keys, queries_.heads(stage_)); });
        if (next.slice == 0) sums.add_heads(queries_.weights(stage_));
      }
      queries_.await_loads();
      if (next.token != step.token) store();

      stage_ ^= 1;
      ++steps;
      if (next.token == tokens.end) break;
      finish();
      step = next;
    }
    // In decode the stages hold all of q, and from here on each wavefront runs by itself.
    q_is_resident_ = tokens_ == 1 && steps <= 2;
    if (q_is_resident_) stage_ = 0;
  }

 private:
  const IndexerScoresArgs& args_;
  int tokens_;
  QueryStages<Traits> queries_;
  int stage_ = 0;
  bool q_is_resident_ = false;
};

}  // namespace hipattn::kernels
