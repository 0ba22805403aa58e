// Attention and its gradients in double, one score at a time, on dense [B, S, H, D] values.
#pragma once

#include <vector>

#include "support/values.h"

namespace hipattn::test {

struct AttentionCase {
  DType dtype = DType::bf16;
  int batch = 1, heads = 1, key_heads = 1, queries = 1, keys = 1, head_size = 64, value_size = 64;
  double scale = 0.125;
  int window_left = -1, window_right = -1;
  double softcap = 0;
  double dropout = 0;
  uint32_t dropout_key = 0, dropout_stream = 0;
  std::vector<int> key_lengths;  // [B], or empty
  Values bias;                   // [H, Sq, Sk], or empty
  Values slopes, sinks;          // [H], or empty
};

struct AttentionValues {
  Values q, k, v, grad_out, grad_lse;
};

struct AttentionResults {
  Values out, lse, grad_q, grad_k, grad_v, grad_bias, grad_sinks;
};

AttentionValues random_attention_values(const AttentionCase& shape);
AttentionResults reference_attention(const AttentionCase& shape, const AttentionValues& values);

}  // namespace hipattn::test
