// Indexer scores for q and k in aligned chunks, with scores.h's tiles and bits. The weights of all the
// workgroup's tokens wait in LDS as fp32, so a step loads only q, and has no branch that depends on a type or
// a layout:
//
//   fetch      the next step's heads
//   multiply   this step's, by the wave's keys, ahead of other waves' arithmetic
//   add        weight * relu(dot), beside the other waves' products
//   deliver    the next step's heads, to the other stage
//   store      a token's scores, after its last step
//   barrier
//
// In decode the two stages hold all of q. It is then loaded once, and each wave runs by itself.
#pragma once

#include "hip/arch/schedule.h"
#include "hip/indexer/aligned_queries.h"
#include "hip/indexer/scores.h"

namespace hipattn::kernels {

// It is used as PlainTokenLoop is.
template <class Shape>
class PipelinedTokenLoop {
  static constexpr int kStagesAt = Shape::kTiles.stages_at();
  static constexpr int kWeightsAt = Shape::kTiles.weights_at();
  static constexpr int kThreadWeights = kMaxBlockWeights / Shape::kThreads;
  static_assert(Shape::kSlices == 1);

 public:
  HIPATTN_DEVICE PipelinedTokenLoop(const IndexerScoresArgs& args, int batch, int first_token, int tokens,
                                    char* lds)
      : args_(args),
        batch_(batch),
        first_token_(first_token),
        tokens_(tokens),
        heads_(args.heads),
        token_steps_(args.padded_heads.value / kStepHeads),
        queries_stay_(tokens == 1 && heads_ <= 2 * kStepHeads),
        queries_(args, batch, first_token, lds + kStagesAt),
        weights_(reinterpret_cast<float*>(lds + kWeightsAt)) {}

  HIPATTN_DEVICE void begin(uint32_t seers) {
    if (!queries_stay_ || !has_weights_) fetch(stage_, seers, 0);
  }

  HIPATTN_DEVICE void publish() {
    if (queries_stay_ && has_weights_) return;
    if (queries_stay_) {
      if constexpr (!Queries::kDirect) queries_.deliver(0);
      fetch(1, heads_ > kStepHeads ? 1 : 0, kStepHeads);
    }
    if (!has_weights_) stage_weights();
    has_weights_ = true;
    queries_.deliver(queries_stay_ ? 1 : stage_);
    workgroup_sync();
  }

  template <class Keys, class Sums, class Store>
  HIPATTN_DEVICE void run(uint32_t seers, uint32_t wave_seers, const Keys& wave_keys, Sums& sums,
                          const Store& store) {
    const auto score = [&](int stage, int token, int head) HIPATTN_LAMBDA {
      if ((wave_seers >> token & 1) == 0) return;
      sums.clear_dots();
      set_priority<1>();
      wave_keys.with_slice(
          0, [&](const auto& keys) HIPATTN_LAMBDA { sums.multiply(keys, queries_.heads(stage)); });
      set_priority<0>();
      sums.add_heads(weights_ + (token * token_steps_ + head / kStepHeads) * kStepHeads);
    };
    if (queries_stay_) {
      score(0, 0, 0);
      if (heads_ > kStepHeads) score(1, 0, kStepHeads);
      return store(0);
    }
    await_all_loads();
    HIPATTN_NO_UNROLL
    for (int head = 0;;) {
      const int token = lowest_set_bit(seers);
      const bool ends_token = head + kStepHeads >= heads_;
      const int next_head = ends_token ? 0 : head + kStepHeads;
      seers &= seers - (ends_token ? 1 : 0);
      fetch(stage_ ^ 1, seers, next_head);
      score(stage_, token, head);
      stage_ ^= 1;
      queries_.deliver(stage_);
      if (ends_token) store(token);
      if (seers == 0) return;
      head = next_head;
      workgroup_sync();
    }
  }

 private:
  using Queries = AlignedQueries<Shape>;

  // Of the first of `tokens`. With none, it reads nothing.
  HIPATTN_DEVICE void fetch(int stage, uint32_t tokens, int head) {
    const int token = tokens == 0 ? 0 : lowest_set_bit(tokens);
    queries_.fetch(stage, token, head, tokens == 0 ? 0 : min_of(heads_ - head, kStepHeads));
  }

  HIPATTN_DEVICE void stage_weights() const {
    const DType dtype = reread(args_).weights.dtype;
    if (dtype == DType::f32) {
      stage_weights<uint32_t>([](uint32_t bits) HIPATTN_LAMBDA { return bit_cast<float>(bits); });
    } else if (is_fp8(Shape::kStored) && is_fp8(dtype)) {
      stage_weights<uint8_t>([&](uint8_t bits) HIPATTN_LAMBDA { return fp8_to_float(bits, dtype); });
    } else {
      stage_weights<uint16_t>([&](uint16_t bits) HIPATTN_LAMBDA {
        return dtype == DType::f16 ? to_float<DType::f16>(bits) : to_float<DType::bf16>(bits);
      });
    }
  }

  // Those that don't exist repeat another's load, so that all of a thread's are in flight at once.
  template <class Bits, class Decode>
  HIPATTN_DEVICE void stage_weights(const Decode& decode) const {
    const IndexerScoresArgs& args = reread(args_);
    const Bits* first = args.weights.address<Bits>(batch_, first_token_);
    const int thread = recomputed(thread_index());
    Bits loaded[kThreadWeights];
    HIPATTN_UNROLL
    for (int i = 0; i < kThreadWeights; ++i) {
      int token = thread + i * Shape::kThreads;
      const uint32_t head = min_of(args.padded_heads.take_from(token), heads_ - 1);
      loaded[i] = first[static_cast<uint32_t>(min_of(token, tokens_ - 1)) * args.weights.stride[1] +
                        head * args.weights.stride[2]];
    }
    HIPATTN_UNROLL
    for (int i = 0; i < kThreadWeights; ++i) {
      const int index = thread + i * Shape::kThreads;
      weights_[index] = args.padded_heads.remainder(index) < heads_ ? decode(loaded[i]) : 0;
    }
  }

  const IndexerScoresArgs& args_;
  int batch_, first_token_, tokens_;
  int heads_, token_steps_;
  bool queries_stay_;
  Queries queries_;
  float* weights_;
  int stage_ = 0;
  bool has_weights_ = false;
};

template <class Shape>
using PipelinedScoreBlock = ScoreBlock<Shape, HeadSums<Shape>, PipelinedTokenLoop<Shape>>;

// No plan chooses it where there are no matrix units.
template <DType Type, KernelPath Path, int Depth, int Variant>
struct PipelinedIndexerScores : Choose<has_matrix_product(kFamily, DType::f16),
                                       PipelinedScoreBlock<IndexerShape<Type, Path, Depth, Variant, true>>,
                                       IndexerScores<Type, Path, Depth, Variant>> {};

}  // namespace hipattn::kernels
