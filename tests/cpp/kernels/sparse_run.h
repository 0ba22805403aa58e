// One call of sparse attention, forward and backward, against doubles.
#pragma once

#include <algorithm>
#include <cmath>
#include <deque>
#include <numeric>
#include <tuple>

#include "hipattn/sparse_attention.h"
#include "support/support.h"

namespace hipattn::test {

struct SparseCase {
  DType dtype;
  int tokens, heads, key_heads, head_size, value_size;
  int keys, topk;
  bool has_own_values = false;
  int row_padding = 0;  // NaN after each row of q, k and v
};

class SparseRun {
 public:
  // About a tenth of the entries are negative, and the last key, which holds NaN, is in no list.
  explicit SparseRun(const SparseCase& shape)
      : q(random_values(shape.dtype, int64_t{shape.tokens} * shape.heads * shape.head_size, 1)),
        k(random_values(shape.dtype, int64_t{shape.keys} * shape.key_heads * shape.head_size, 2)),
        v(random_values(shape.dtype, int64_t{shape.keys} * shape.key_heads * shape.value_size, 3)),
        sinks(random_values(DType::f32, shape.heads, 4)),
        indices(random_values(DType::f32, int64_t{shape.tokens} * shape.topk, 5)),
        shape_(shape) {
    for (double& index : indices)
      index = index > 1.3 ? -1 : std::floor(std::fmod(std::abs(index) * 1e4, shape.keys - 1));
    std::fill(k.end() - int64_t{shape.key_heads} * shape.head_size, k.end(), NAN);
    device.compute_units = 1;
  }

  // The tensors of a call without pages. A test may then change `params`.
  void upload() {
    params.q = rows<4>(q, {1, shape_.tokens, shape_.heads, shape_.head_size});
    params.k = rows<4>(k, {1, shape_.keys, shape_.key_heads, shape_.head_size});
    if (shape_.has_own_values) params.v = rows<4>(v, {1, shape_.keys, shape_.key_heads, shape_.value_size});
    params.indices = filled<3>(DType::i32, {1, shape_.tokens, shape_.topk}, indices);
    params.sinks = filled<1>(DType::f32, {shape_.heads}, sinks);
    params.out = unwritten<4>(shape_.dtype, {1, shape_.tokens, shape_.heads, shape_.value_size});
    params.lse = unwritten<3>(DType::f32, {1, shape_.heads, shape_.tokens});
    if (shape_.dtype != DType::f32) params.out_residual = unwritten<4>(shape_.dtype, params.out.size);
    params.softmax_state = unwritten<4>(DType::f32, {1, shape_.tokens, shape_.heads, 2});
  }

  SparseAttentionPlan check_forward(KernelPath path = KernelPath::automatic) {
    const SparseAttentionPlan plan = plan_sparse_attention(params, device, path);
    launch_sparse_attention(params, plan, Buffer::workspace(plan.workspace_bytes).data(), test_queue());
    const Results expected = reference();
    check(params.out, expected.out);
    Values lse;
    for (int64_t index = 0; index < params.lse.numel(); ++index) {
      const int64_t tokens = params.lse.size[2], position = index % tokens,
                    head = index / tokens % shape_.heads;
      lse.push_back(expected.lse[(index / tokens / shape_.heads * tokens + position) * shape_.heads + head]);
    }
    check(params.lse, lse);
    return plan;
  }

  // After check_forward.
  SparseAttentionBackwardPlan check_backward(int64_t chunk_bytes, bool joins_gradients) {
    SparseAttentionBackwardParams backward;
    static_cast<SparseAttentionInputs&>(backward) = params;
    backward.out = params.out;
    backward.out_residual = params.out_residual;
    backward.softmax_state = params.softmax_state.value_or(TensorView<4>{});
    backward.grad_out = rows<4>(grad_out_, params.out.size);
    backward.chunk_bytes = chunk_bytes;
    const auto grad_q = unwritten<4>(shape_.dtype, params.q.size),
               grad_k = unwritten<4>(shape_.dtype, params.k.size);
    const auto grad_v = unwritten<4>(shape_.dtype, {1, shape_.keys, shape_.key_heads, shape_.value_size});
    const auto grad_sinks = unwritten<1>(DType::f32, {shape_.heads});
    std::tie(backward.grad_q, backward.grad_k, backward.grad_v, backward.grad_sinks) =
        std::tuple(grad_q, grad_k, grad_v, grad_sinks);
    if (joins_gradients) backward.grad_v.reset();
    const SparseAttentionBackwardPlan plan = plan_sparse_attention_backward(backward, device);
    launch_sparse_attention_backward(backward, plan, Buffer::workspace(plan.workspace_bytes).data(),
                                     test_queue());
    Results expected = reference();
    for (size_t index = 0; joins_gradients && index < expected.grad_v.size(); ++index) {
      const size_t row = index / shape_.value_size, column = index % shape_.value_size;
      expected.grad_k[row * shape_.head_size + column] += expected.grad_v[index];
    }
    check(grad_q, expected.grad_q);
    check(grad_k, expected.grad_k);
    if (!joins_gradients) check(grad_v, expected.grad_v);
    CHECK_CLOSE(download(grad_sinks.data), expected.grad_sinks,
                tolerance_for(shape_.dtype, expected.grad_sinks));
    return plan;
  }

  template <int Rank>
  TensorView<Rank> filled(DType dtype, const std::array<int64_t, Rank>& size, const Values& values) {
    return buffers_.emplace_back(dtype, values).template view<Rank>(size);
  }
  template <int Rank>
  TensorView<Rank> unwritten(DType dtype, const std::array<int64_t, Rank>& size) {
    return filled<Rank>(dtype, size, Values(dense_view<Rank>(nullptr, dtype, size).numel(), 96));
  }
  Values download(const void* data) const {
    return std::find_if(buffers_.begin(), buffers_.end(),
                        [&](const Buffer& each) { return each.data() == data; })
        ->download();
  }

  // What the reference reads. An index of `keys` or more stands for any reason to give a token NaN.
  Values q, k, v, sinks, indices;
  SparseAttentionParams params;
  Device device = test_queue().device();

 private:
  struct Results {
    Values out, lse, grad_q, grad_k, grad_v, grad_sinks;  // lse is [token, head]
  };

  static Tolerance tolerance_for(DType dtype, const Values& expected) {
    return {(dtype == DType::f32 ? 16 : 1) * epsilon(dtype) * largest_magnitude(expected), 0};
  }
  template <int Rank>
  void check(const TensorView<Rank>& result, const Values& expected) const {
    CHECK_CLOSE(download(result.data), expected, tolerance_for(result.dtype, expected));
  }

  template <int Rank>
  TensorView<Rank> rows(const Values& values, std::array<int64_t, Rank> size) {
    Values padded;
    for (auto row = values.begin(); row != values.end(); row += size.back()) {
      padded.insert(padded.end(), row, row + size.back());
      padded.insert(padded.end(), shape_.row_padding, NAN);
    }
    size.back() += shape_.row_padding;
    TensorView<Rank> view = filled<Rank>(shape_.dtype, size, padded);
    view.size.back() -= shape_.row_padding;
    return view;
  }

  static double dot(const double* a, const double* b, int count) {
    return std::inner_product(a, a + count, b, 0.0);
  }
  static void add_scaled(double* sums, double factor, const double* terms, int count) {
    for (int index = 0; index < count; ++index) sums[index] += factor * terms[index];
  }

  Results reference() const {
    Results results{Values(grad_out_.size()), {}, Values(q.size()), Values(k.size()), Values(v.size()),
                    Values(sinks.size())};
    for (int64_t row = 0; row < int64_t{shape_.tokens} * shape_.heads; ++row) add_row(row, results);
    return results;
  }

  void add_row(int64_t row, Results& results) const {
    const int64_t size = shape_.head_size, width = shape_.value_size, head = row % shape_.heads;
    const double scale = 1 / std::sqrt(size);
    std::vector<std::pair<int64_t, double>> weights;  // of rows of k
    const double sink = std::exp(sinks[head]);
    double sum = sink;
    for (int place = 0; place < shape_.topk; ++place) {
      const auto key = static_cast<int64_t>(indices[row / shape_.heads * shape_.topk + place]);
      if (key >= shape_.keys) sum = NAN;
      if (key < 0 || key >= shape_.keys) continue;
      const int64_t key_row = key * shape_.key_heads + head / (shape_.heads / shape_.key_heads);
      sum += weights
                 .emplace_back(key_row,
                               std::exp(scale * dot(&q[row * size], &k[key_row * size], shape_.head_size)))
                 .second;
    }
    const auto values_of = [&](int64_t key_row) {
      return shape_.has_own_values ? &v[key_row * width] : &k[key_row * size];
    };
    double* out = &results.out[row * width];
    std::fill_n(out, width, 0 * sum);
    for (const auto& [key_row, weight] : weights)
      add_scaled(out, weight / sum, values_of(key_row), shape_.value_size);
    results.lse.push_back(std::log(sum));

    const double* incoming = &grad_out_[row * width];
    const double delta = dot(incoming, out, shape_.value_size);
    results.grad_sinks[head] -= sink / sum * delta;
    for (const auto& [key_row, weight] : weights) {
      const double gradient =
          scale * weight / sum * (dot(incoming, values_of(key_row), shape_.value_size) - delta);
      add_scaled(&results.grad_q[row * size], gradient, &k[key_row * size], shape_.head_size);
      add_scaled(&results.grad_k[key_row * size], gradient, &q[row * size], shape_.head_size);
      add_scaled(&results.grad_v[key_row * width], weight / sum, incoming, shape_.value_size);
    }
  }

  SparseCase shape_;
  Values grad_out_ =
      random_values(shape_.dtype, int64_t{shape_.tokens} * shape_.heads * shape_.value_size, 6);
  std::deque<Buffer> buffers_;
};

}  // namespace hipattn::test
