// Indexer scores for q and k in aligned chunks, with scores.h's layout and bits. The weights of all the
// workgroup's tokens wait in LDS as fp32, so a step loads only q, and has no branch on a type or a layout:
//
//   fetch      the next step's heads
//   multiply   this step's, by the wavefront's keys
//   add        weight * relu(dot)
//   commit     the next step's heads, to the other stage
//   store      a token's scores, after its last step
//   barrier
//
// One wavefront's sums run beside another's product. Tiles with `overlaps_sums` also cut a step's heads into
// halves, and sum each half beside the same wavefront's next product. The second half's sums, and the store,
// then come after the barrier.
//
// In decode the two stages hold all of q. It is then loaded once, and each wavefront runs by itself.
#pragma once

#include "hip/arch/schedule.h"
#include "hip/indexer/aligned_queries.h"
#include "hip/indexer/scores.h"

namespace hipattn::kernels {

// It is used as GeneralMainLoop is.
template <class Traits>
class PipelinedMainLoop {
  static constexpr int kStagesAt = Traits::kTiles.stages_at();
  static constexpr int kWeightsAt = Traits::kTiles.weights_at();
  static constexpr int kThreadWeights = kMaxWorkgroupWeights / Traits::kThreads;
  static constexpr bool kOverlapsSums = Traits::kTiles.overlaps_sums;
  static constexpr int kProductHeads = kOverlapsSums ? kStepHeads / 2 : kStepHeads;
  static_assert(Traits::kSlices == 1);

 public:
  HIPATTN_DEVICE PipelinedMainLoop(const IndexerScoresArgs& args, int batch, int first_token, int tokens,
                                   char* lds)
      : args_(args),
        batch_(batch),
        first_token_(first_token),
        tokens_(tokens),
        heads_(args.heads),
        token_steps_(args.padded_heads.value / kStepHeads),
        q_is_resident_(tokens == 1 && heads_ <= 2 * kStepHeads),
        queries_(args, batch, first_token, lds + kStagesAt),
        weights_(reinterpret_cast<float*>(lds + kWeightsAt)) {}

  HIPATTN_DEVICE void begin(IndexRange tokens) {
    if (q_is_resident_ && has_weights_) return;
    queries_.seek(tokens.start);
    queries_.fetch(stage_);
  }

  HIPATTN_DEVICE void finish() {
    if (q_is_resident_ && has_weights_) return;
    if (q_is_resident_) {
      if constexpr (!Queries::kDirect) queries_.commit(0);
      queries_.fetch(1, heads_ > kStepHeads);
    }
    if (!has_weights_) stage_weights();
    has_weights_ = true;
    queries_.commit(q_is_resident_ ? 1 : stage_);
    workgroup_sync();
  }

  template <class Keys, class Sums, class Store>
  HIPATTN_DEVICE void run(IndexRange tokens, IndexRange wave_tokens, const Keys& keys, Sums& sums,
                          const Store& store) {
    int step = tokens.start * token_steps_;
    if (q_is_resident_) {
      const auto score = [&](int stage) HIPATTN_LAMBDA {
        const Dots first = multiply(keys, stage, 0);
        const Dots second = kOverlapsSums ? multiply(keys, stage, kProductHeads) : Dots{};
        sums.add_heads(first, weights(step + stage));
        if constexpr (kOverlapsSums) sums.add_heads(second, weights(step + stage) + kProductHeads);
      };
      if (wave_tokens.holds(0)) {
        score(0);
        if (heads_ > kStepHeads) score(1);
      }
      return store();
    }

    int until_store = token_steps_;
    await_all_loads();
    if constexpr (kOverlapsSums) {
      int steps = (tokens.end - tokens.start) * token_steps_;
      queries_.fetch(stage_ ^ 1, steps > 1);
      Dots first = multiply(keys, stage_, 0), second;
      HIPATTN_NO_UNROLL
      for (;; ++step) {
        second = multiply(keys, stage_, kProductHeads);
        sums.add_heads(first, weights(step));
        queries_.commit(stage_ ^= 1);
        if (--steps == 0) break;
        // The compiler would move loads into registers down to their use, but not past a barrier.
        if constexpr (!Queries::kDirect) queries_.fetch(stage_ ^ 1, steps > 1);
        workgroup_sync();
        if constexpr (Queries::kDirect) queries_.fetch(stage_ ^ 1, steps > 1);
        first = multiply(keys, stage_, 0);
        sums.add_heads(second, weights(step) + kProductHeads);
        if (--until_store != 0) continue;
        store();
        until_store = token_steps_;
      }
      sums.add_heads(second, weights(step) + kProductHeads);
      store();
    } else {
      HIPATTN_NO_UNROLL
      for (int token = tokens.start;; ++step) {
        queries_.fetch(stage_ ^ 1, until_store > 1 || token + 1 < tokens.end);
        if (wave_tokens.holds(token)) sums.add_heads(multiply(keys, stage_, 0), weights(step));
        queries_.commit(stage_ ^= 1);
        if (--until_store == 0) {
          store();
          if (++token == tokens.end) break;
          until_store = token_steps_;
        }
        workgroup_sync();
      }
    }
  }

 private:
  using Queries = AlignedQueries<Traits>;
  using Dots = Accumulator<typename Traits::Product, Traits::kWaveKeys, kProductHeads>;

  // Of a pointer that the loop advanced, the compiler would lose the alignment, and read single words.
  HIPATTN_DEVICE const float* weights(int step) const { return weights_ + step * kStepHeads; }

  template <class Keys>
  HIPATTN_DEVICE Dots multiply(const Keys& keys, int stage, int first_head) const {
    Dots dots{};
    set_priority<1>();
    keys.with_slice(0, [&](const auto& held) HIPATTN_LAMBDA {
      Traits::Product::multiply(dots, held, queries_.heads(stage, first_head));
    });
    set_priority<0>();
    return Dots{dots};  // a copy: clang 21 miscompiles a lambda's reference to the return value itself
  }

  HIPATTN_DEVICE void stage_weights() const {
    const DType dtype = reread(args_).weights.dtype;
    if (dtype == DType::f32) return stage_weights<uint32_t>(DType::f32);
    if (is_fp8(Traits::kStored) && is_fp8(dtype)) return stage_weights<uint8_t>(dtype);
    stage_weights<uint16_t>(dtype == DType::f16 ? DType::f16 : DType::bf16);
  }

  // Those that don't exist repeat another's load, so that all of a thread's are in flight at once.
  template <class Bits>
  HIPATTN_DEVICE void stage_weights(DType dtype) const {
    const IndexerScoresArgs& args = reread(args_);
    const Bits* first = args.weights.address<Bits>(batch_, first_token_);
    const int thread = recomputed(thread_index());
    Bits loaded[kThreadWeights];
    HIPATTN_UNROLL
    for (int i = 0; i < kThreadWeights; ++i) {
      int token = thread + i * Traits::kThreads;
      const uint32_t head = min_of(args.padded_heads.take_from(token), heads_ - 1);
      loaded[i] = first[static_cast<uint32_t>(min_of(token, tokens_ - 1)) * args.weights.stride[1] +
                        head * args.weights.stride[2]];
    }
    HIPATTN_UNROLL
    for (int i = 0; i < kThreadWeights; ++i) {
      const int index = thread + i * Traits::kThreads;
      const float weight = weight_from<Traits::kStored>(loaded[i], dtype);
      weights_[index] = args.padded_heads.remainder(index) < heads_ ? weight : 0;
    }
  }

  const IndexerScoresArgs& args_;
  int batch_, first_token_, tokens_;
  int heads_, token_steps_;
  bool q_is_resident_;
  Queries queries_;
  float* weights_;
  int stage_ = 0;
  bool has_weights_ = false;
};

template <class Traits>
using PipelinedScoresKernel = ScoresKernel<Traits, HeadSums<Traits>, PipelinedMainLoop<Traits>>;

// No plan chooses it where there are no matrix units.
template <DType Type, KernelPath Path, int Depth, int Variant>
struct PipelinedIndexerScores : Choose<has_matrix_product(kFamily, DType::f16),
                                       PipelinedScoresKernel<IndexerTraits<Type, Path, Depth, Variant, true>>,
                                       IndexerScores<Type, Path, Depth, Variant>> {};

}  // namespace hipattn::kernels
