#include "hipattn/indexer_training.h"

#include <cmath>
#include <numeric>

#include "support/support.h"

namespace hipattn::test {
namespace {

// Dot products of these are exact, so no rounding moves one across relu's corner.
Values on_grid(Values values) {
  for (double& value : values) value = std::round(value * 8) / 8;
  return values;
}

// One batch. Without `indices`, token t sees the keys up to pos0 + t.
struct Training {
  DType dtype;
  int64_t tokens, keys, heads, head_size;
  Values indices{};
  int64_t pos0 = 0;
  int64_t slots = indices.empty() ? keys : static_cast<int64_t>(indices.size()) / tokens;
  Values q = on_grid(random_values(dtype, tokens * heads * head_size, 1));
  Values k = on_grid(random_values(dtype, keys* head_size, 2));
  Values weights = random_values(DType::f32, tokens* heads, 3);
  Values grad = random_values(DType::f32, tokens* slots, 4);

  struct Results {
    Values scores, grad_q, grad_k, grad_weights;
  };

  Results expected() const {
    Results out{Values(grad.size(), -INFINITY), Values(q.size()), Values(k.size()), Values(weights.size())};
    for (int64_t entry = 0; entry < tokens * slots; ++entry) {
      const int64_t token = entry / slots;
      const int64_t key = indices.empty() ? entry % slots : static_cast<int64_t>(indices[entry]);
      if (key >= keys) out.scores[entry] = NAN;
      if (key < 0 || key >= keys || (indices.empty() && key > pos0 + token)) continue;
      out.scores[entry] = 0;
      for (int64_t head = token * heads; head < (token + 1) * heads; ++head) {
        const auto first = q.begin() + head * head_size;
        const double dot = std::inner_product(first, first + head_size, k.begin() + key * head_size, 0.0);
        if (dot <= 0) continue;
        out.scores[entry] += weights[head] * dot;
        out.grad_weights[head] += grad[entry] * dot;
        for (int64_t column = 0; column < head_size; ++column) {
          out.grad_q[head * head_size + column] += grad[entry] * weights[head] * k[key * head_size + column];
          out.grad_k[key * head_size + column] += grad[entry] * weights[head] * q[head * head_size + column];
        }
      }
    }
    return out;
  }

  // Returns the plan's groups of tokens.
  int64_t check(int64_t workspace_limit) const {
    const Buffer q_in(dtype, q), k_in(dtype, k), weights_in(DType::f32, weights), grad_in(DType::f32, grad);
    const Buffer lists(DType::i32, indices.empty() ? Values{0} : indices);
    const Buffer grad_q(dtype, tokens * heads * head_size), grad_k(dtype, keys * head_size);
    const Buffer grad_weights(DType::f32, tokens * heads), scores(DType::f32, tokens * slots);
    IndexerBackwardParams params;
    params.q = q_in.view<4>({1, tokens, heads, head_size});
    params.k = k_in.view<3>({1, keys, head_size});
    params.weights = weights_in.view<3>({1, tokens, heads});
    params.causal = indices.empty();
    params.pos0 = pos0;
    if (!indices.empty()) params.indices = lists.view<3>({1, tokens, slots});
    params.grad_out = grad_in.view<3>({1, tokens, slots});
    params.grad_q = grad_q.view<4>(params.q.size);
    params.grad_k = grad_k.view<3>(params.k.size);
    params.grad_weights = grad_weights.view<3>(params.weights.size);
    params.workspace_limit = workspace_limit;
    const IndexerBackwardPlan plan = plan_indexer_backward(params, test_queue().device());
    const Buffer workspace = Buffer::workspace(plan.workspace_bytes);
    launch_indexer_backward(params, plan, workspace.data(), test_queue());

    const Results exact = expected();
    const double share = dtype == DType::f32 ? 1e-6 : 1e-3;
    CHECK_CLOSE(grad_q.download(), exact.grad_q, {share * largest_magnitude(exact.grad_q), 0});
    CHECK_CLOSE(grad_k.download(), exact.grad_k, {share * largest_magnitude(exact.grad_k), 0});
    CHECK_CLOSE(grad_weights.download(), exact.grad_weights,
                {1e-6 * largest_magnitude(exact.grad_weights), 0});
    if (params.indices) {
      const SparseIndexerParams listed{params, *params.indices, scores.view<3>({1, tokens, slots})};
      launch_sparse_indexer_scores(listed, plan_sparse_indexer_scores(listed, test_queue().device()), nullptr,
                                   test_queue());
      CHECK_CLOSE(scores.download(), exact.scores, {1e-6 * largest_magnitude(exact.scores), 0});
    }
    return plan.token_groups;
  }
};

TEST_CASE("indexer training: gradients of causal scores, with the tokens split or not") {
  CHECK(Training{DType::f16, 2, 66, 35, 72, {}, 63}.check(1 << 20) == 2);
  CHECK(Training{DType::f32, 2, 20, 3, 7, {}, 15}.check(0) == 1);
}

TEST_CASE("indexer training: listed keys with wide heads, a window of tokens at a time") {
  const Values indices{4, -1, 0, 4, -1, -1, -1, -1, 9, 4, 8, -7};
  CHECK(Training{DType::f16, 3, 9, 5, 136, indices}.check(int64_t{2} * 4 * 136 * sizeof(float)) == 2);
}

}  // namespace
}  // namespace hipattn::test
