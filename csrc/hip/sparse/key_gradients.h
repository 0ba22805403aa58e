// Adds up each key's terms of dK and dV, in the order of the tokens. Path, size and variant mean nothing to
// it.
//
// A wavefront takes one key and key head, and a chunk of columns in each lane. It uses no LDS.
#pragma once

#include "hip/sparse/backward_args.h"
#include "hip/tile/elements.h"

namespace hipattn::kernels {

template <DType Type, KernelPath, int, int>
struct SparseKeyGradients {
  using Args = SparseBackwardArgs;
  static constexpr int kThreads = kKeyGradientsThreads;
  static constexpr int kWorkgroupsPerCu = 8;

  static HIPATTN_DEVICE void run(const Args& args, unsigned workgroup, char* /*lds*/) {
    const SparseArgs& inputs = args.inputs;
    const TokenChunk& chunk = args.chunk;
    const unsigned keys = inputs.lists[0].limit,
                   waves_in_row = ceil_div(args.terms_pitch, kWaveSize * kLength);
    const unsigned wave = workgroup * (kThreads / kWaveSize) + wave_index();
    auto row = static_cast<int>(wave / waves_in_row);
    const int key_head = inputs.key_heads.take_from(row);
    const auto sequence = static_cast<int>(row / keys), key = static_cast<int>(row % keys);
    if (sequence >= chunk.batches) return;
    const int column = static_cast<int>(wave % waves_in_row * kWaveSize + lane_index()) * kLength;
    const bool is_inside = column < args.terms_pitch;

    float sums[kLength] = {};
    bool is_used = false;
    HIPATTN_NO_UNROLL
    for (int first = 0; first < chunk.tokens; first += kWaveSize) {
      KeyUse use{0, 0};
      if (first + lane_index() < chunk.tokens)
        use = args.uses[int64_t{row} * chunk.tokens + first + lane_index()];
      HIPATTN_NO_UNROLL
      for (uint64_t lanes = lanes_where(use.count > 0); lanes != 0; lanes &= lanes - 1) {
        const unsigned lane = lowest_lane(lanes);
        const int piece = sequence * chunk.tokens + first + static_cast<int>(lane);
        const int64_t index = args.terms_row(piece, static_cast<int>(broadcast(use.place, lane)), key_head);
        add_terms(sums, args.terms, index * args.terms_pitch + (is_inside ? column : 0),
                  static_cast<float>(broadcast(use.count, lane)));
        is_used = true;
      }
    }

    const bool is_first = chunk.first_token == 0, is_last = chunk.first_token + chunk.tokens == inputs.tokens;
    if (!is_inside || !(is_used || is_first || is_last)) return;
    if (!is_first || !is_last) {
      auto* earlier = reinterpret_cast<uint32_t*>(args.key_sums) +
                      (int64_t{key} * inputs.key_heads.value + key_head) * args.terms_pitch + column;
      carry_over(sums, earlier, !is_first, !is_last);
    }
    if (!is_last) return;
    const bool of_values = column >= args.first_value_term;
    const HeadsView& gradient = of_values ? args.grad_v : args.grad_k;
    round_run<Type, kLength>(sums).store_in_row(
        static_cast<Element<Type>*>(gradient.data) +
            gradient.offset(chunk.first_batch + sequence, key, key_head),
        column - (of_values ? args.first_value_term : 0), of_values ? inputs.value_size : inputs.head_size,
        gradient.access == Access::chunks);
  }

 private:
  static constexpr int kLength = kChunkLength<Type>;

  static HIPATTN_DEVICE void add_terms(float (&sums)[kLength], const void* terms, int64_t offset,
                                       float count) {
    constexpr DType kTerms = term_type(Type);
    HIPATTN_UNROLL
    for (int first = 0; first < kLength; first += kChunkLength<kTerms>) {
      const auto chunk = Chunk<kTerms>::load(static_cast<const Element<kTerms>*>(terms) + offset + first);
      HIPATTN_UNROLL
      for (int e = 0; e < kChunkLength<kTerms>; ++e)
        sums[first + e] = fused_multiply_add(to_float<kTerms>(chunk[e]), count, sums[first + e]);
    }
  }

  static HIPATTN_DEVICE void carry_over(float (&sums)[kLength], uint32_t* kept, bool reads, bool writes) {
    HIPATTN_UNROLL
    for (int first = 0; first < kLength; first += 4) {
      const auto earlier = reads ? Chunk<DType::f32>::load(kept + first) : Chunk<DType::f32>{};
      HIPATTN_UNROLL
      for (int e = 0; e < 4; ++e) sums[first + e] += bit_cast<float>(earlier[e]);
      if (writes) round_run<DType::f32, 4>(&sums[first]).store(kept + first);
    }
  }
};

}  // namespace hipattn::kernels
