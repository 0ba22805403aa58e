// What the host passes to the kernels of sparse attention's backward pass.
//
// Many tokens add to one key's gradients, and atomic additions would not repeat bit for bit. So the pass
// takes a chunk of tokens at a time, and for each:
//
//   query_gradients.h   recomputes the scores, sums dQ, and leaves dS and P
//   key_terms.h         multiplies those by Q and dO, for each token's terms of dK and dV
//   key_uses.h          notes where each key stands in each token's list
//   key_gradients.h     adds up each key's terms, in the order of the tokens
#pragma once

#include "hip/sparse/args.h"

namespace hipattn::kernels {

// A key that a list repeats has the same terms at each place, so any one place will do.
struct alignas(8) KeyUse {
  int place, count;
};

// Each token's term of dK or dV is a small share of the sum, so in float16 it would underflow first.
constexpr DType term_type(DType type) { return type == DType::f16 ? DType::f32 : type; }

// Either some tokens of one sequence, or all the tokens of some.
struct TokenChunk {
  int first_batch, batches;
  int first_token, tokens;
};

struct SparseBackwardArgs {
  SparseArgs inputs;  // its pieces are the chunk's tokens
  TokenChunk chunk;
  HeadsView out, grad_out, grad_lse;
  const void* out_residual;
  const SoftmaxState* softmax_state;
  HeadsView grad_q, grad_k, grad_v, grad_sinks;

  float* sink_terms;  // [batch, token, head]
  void* weights;      // [piece, key head, dS or P, head of the group, weights_pitch], or null for dQ alone
  void* terms;        // [piece, place, key head, terms_pitch], with dV's from `first_value_term`
  KeyUse* uses;       // [sequence of the chunk, key, token of the chunk]
  float* key_sums;    // [key, key head, terms_pitch], between the chunks of one sequence
  int weights_pitch, terms_pitch, first_value_term;
  bool has_whole_steps;  // every step of key_terms.h suits TileLoader::begin_whole

  // Whether dV's terms are added to dK's, and have no place of their own.
  constexpr bool joins_gradients() const { return terms_pitch == first_value_term; }
  constexpr int first_list() const { return chunk.first_batch * inputs.tokens + chunk.first_token; }
  constexpr int64_t weights_row(int piece, int key_head, bool of_values) const {
    return ((int64_t{piece} * inputs.key_heads.value + key_head) * 2 + (of_values ? 1 : 0)) *
           inputs.group.value;
  }
  constexpr int64_t terms_row(int piece, int place, int key_head) const {
    return (int64_t{piece} * inputs.lists[0].count + place) * inputs.key_heads.value + key_head;
  }
};

inline constexpr int kKeyUsesThreads = 256;
inline constexpr int kKeyGradientsThreads = 256;
inline constexpr int kSparseSinkThreads = 256;
inline constexpr int kSparseSinkLdsBytes = kSparseSinkThreads / 32 * sizeof(float);

struct KeyTermTiles {
  ProductKind kind;

  static constexpr int kHeads = 32;
  constexpr int waves() const { return kind.is_matrix() && is_rdna(kind.family) ? 8 : 4; }
  constexpr int threads() const { return waves() * wave_size(kind.family); }
  constexpr int keys() const { return kind.is_matrix() ? 128 : 64; }
  constexpr int columns() const { return kind.is_matrix() ? 128 : 64; }
  constexpr int rows_tile() const { return kind.tile_bytes(kHeads, keys(), Sum::over_rows); }
  constexpr int stage_bytes() const {
    return rows_tile() + kind.tile_bytes(kHeads, columns(), Sum::over_rows);
  }
  // A tile that must be transposed waits in VGPRs.
  constexpr int stages() const { return kind.reads_across_rows() ? 3 : 1; }
  constexpr int lds_bytes() const { return stages() * stage_bytes(); }
};

}  // namespace hipattn::kernels
