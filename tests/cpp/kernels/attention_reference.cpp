#include "kernels/attention_reference.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

namespace hipattn::test {
namespace {

double dot(const double* a, const double* b, int count) { return std::inner_product(a, a + count, b, 0.0); }

void add_scaled(double* to, double factor, const double* from, int count) {
  for (int e = 0; e < count; ++e) to[e] += factor * from[e];
}

uint32_t avalanche(uint32_t word) {
  for (const auto& [shift, factor] : {std::pair(16, 0x85ebca6bU), {13, 0xc2b2ae35U}, {16, 1U}})
    word = (word ^ word >> shift) * factor;
  return word;
}

// What dropout multiplies a probability by, from the words that hip/attention/dropout.h describes.
double dropout_factor(const AttentionCase& shape, uint32_t head_in_batch, uint32_t query, uint32_t key) {
  if (shape.dropout == 0) return 1;
  constexpr uint32_t kGoldenRatio = 0x9e3779b9;
  const uint32_t salt = avalanche(shape.dropout_key ^ avalanche(shape.dropout_stream + kGoldenRatio));
  const uint32_t of_key = avalanche(key * kGoldenRatio + salt);
  const uint32_t of_query = avalanche(avalanche(query + avalanche(salt)) ^ avalanche(head_in_batch ^ salt));
  const uint32_t draw = (of_query | 1U) * (of_key | 1U);
  return draw < shape.dropout * 0x1p32 ? 0 : 1 / (1 - shape.dropout);
}

void attend_row(const AttentionCase& shape, const AttentionValues& in, int b, int i, int h,
                AttentionResults& results) {
  const int length = shape.key_lengths.empty() ? shape.keys : shape.key_lengths[b];
  const int place = i + length - shape.queries;
  const int begin = shape.window_left < 0 ? 0 : std::max(0, place - shape.window_left);
  const int end = shape.window_right < 0 ? length : std::min(length, place + shape.window_right + 1);
  const int64_t row = (int64_t{b} * shape.queries + i) * shape.heads + h;
  const int64_t stat = (int64_t{b} * shape.heads + h) * shape.queries + i;
  const int64_t bias_row = (int64_t{h} * shape.queries + i) * shape.keys;
  const auto key_row = [&](int j) {
    return (int64_t{b} * shape.keys + j) * shape.key_heads + h / (shape.heads / shape.key_heads);
  };
  const int depth = shape.head_size;
  const int width = shape.value_size;
  const double* q = in.q.data() + row * depth;
  const double* grad_out = in.grad_out.data() + row * width;
  double* out = results.out.data() + row * width;

  const auto kept = [&](int j) { return dropout_factor(shape, b * shape.heads + h, i, j); };
  Values logits(shape.keys);
  Values cap_slope(shape.keys, 1);
  const double sink = shape.sinks.empty() ? -HUGE_VAL : shape.sinks[h];
  double total = std::exp(sink);
  for (int j = begin; j < end; ++j) {
    double& logit = logits[j];
    logit = shape.scale * dot(q, in.k.data() + key_row(j) * depth, depth);
    if (shape.softcap > 0) {
      cap_slope[j] = 1 - std::pow(std::tanh(logit / shape.softcap), 2);
      logit = shape.softcap * std::tanh(logit / shape.softcap);
    }
    if (!shape.slopes.empty()) logit -= shape.slopes[h] * std::abs(place - j);
    if (!shape.bias.empty()) logit += shape.bias[bias_row + j];
    total += std::exp(logit);
  }
  results.lse[stat] = std::log(total);
  for (int j = begin; j < end; ++j)
    add_scaled(out, kept(j) * std::exp(logits[j]) / total, in.v.data() + key_row(j) * width, width);

  const double delta = dot(grad_out, out, width) - in.grad_lse[stat];
  if (!shape.sinks.empty()) results.grad_sinks[h] -= std::exp(sink) / total * delta;
  for (int j = begin; j < end; ++j) {
    const double probability = std::exp(logits[j]) / total;
    const double grad_logit =
        probability * (kept(j) * dot(grad_out, in.v.data() + key_row(j) * width, width) - delta);
    const double grad_score = grad_logit * cap_slope[j] * shape.scale;
    if (!shape.bias.empty()) results.grad_bias[bias_row + j] += grad_logit;
    add_scaled(results.grad_q.data() + row * depth, grad_score, in.k.data() + key_row(j) * depth, depth);
    add_scaled(results.grad_k.data() + key_row(j) * depth, grad_score, q, depth);
    add_scaled(results.grad_v.data() + key_row(j) * width, kept(j) * probability, grad_out, width);
  }
}

}  // namespace

AttentionValues random_attention_values(const AttentionCase& shape) {
  const int64_t query_rows = int64_t{shape.batch} * shape.queries * shape.heads;
  const int64_t key_rows = int64_t{shape.batch} * shape.keys * shape.key_heads;
  return {random_values(shape.dtype, query_rows * shape.head_size, 1),
          random_values(shape.dtype, key_rows * shape.head_size, 2),
          random_values(shape.dtype, key_rows * shape.value_size, 3),
          random_values(shape.dtype, query_rows * shape.value_size, 4),
          random_values(DType::f32, query_rows, 5)};
}

AttentionResults reference_attention(const AttentionCase& shape, const AttentionValues& values) {
  AttentionResults results{Values(values.grad_out.size()), Values(values.grad_lse.size()),
                           Values(values.q.size()),        Values(values.k.size()),
                           Values(values.v.size()),        Values(shape.bias.size()),
                           Values(shape.sinks.size())};
  for (int b = 0; b < shape.batch; ++b) {
    for (int i = 0; i < shape.queries; ++i) {
      for (int h = 0; h < shape.heads; ++h) attend_row(shape, values, b, i, h, results);
    }
  }
  return results;
}

}  // namespace hipattn::test
