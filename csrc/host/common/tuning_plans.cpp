// Plans a large call with each tuning candidate. The tuning file holds a digest of the plans.
#include "hipattn/attention_backward.h"
#include "hipattn/conv1x1.h"
#include "hipattn/indexer.h"
#include "host/common/checks.h"
#include "host/common/tuning.h"

namespace hipattn::host {
namespace {

constexpr int64_t kBatch = 64;
constexpr int64_t kLength = 4096;

template <int Rank>
TensorView<Rank> shaped(DType dtype, const std::array<int64_t, Rank>& size) {
  return dense_view<Rank>(nullptr, dtype, size);
}

Explanation explain_forward(const Choice& choice, const Device& device) {
  AttentionParams params;
  params.q = params.k = params.v = params.out = shaped<4>(choice.dtype, {kBatch, kLength, 1, choice.size});
  params.lse = shaped<3>(DType::f32, {kBatch, 1, kLength});
  return explain_attention(params, device);
}

Explanation explain_backward(const Choice& choice, const Device& device) {
  AttentionBackwardParams params;
  params.q = params.k = params.v = params.out = params.grad_out =
      shaped<4>(choice.dtype, {kBatch, kLength, 1, choice.size});
  params.out_residual = params.grad_q = params.grad_k = params.grad_v = params.q;
  params.softmax_state = shaped<4>(DType::f32, {kBatch, 1, kLength, 2});
  return explain_attention_backward(params, device);
}

Explanation explain_convolution(const Choice& choice, const Device& device) {
  constexpr int64_t kChannels = 512;
  Conv1x1Params params;
  params.x = params.out = shaped<4>(choice.dtype, {kBatch, kChannels, 1, kLength});
  params.weight = shaped<2>(choice.dtype, {kChannels, kChannels});
  return explain_conv1x1(params, device);
}

Explanation explain_indexer(const Choice& choice, const Device& device) {
  constexpr int64_t kHeads = 64;
  IndexerScoresParams params;
  params.q = shaped<4>(choice.dtype, {1, kLength, kHeads, choice.size});
  params.k = shaped<3>(choice.dtype, {1, kLength, choice.size});
  params.weights = shaped<3>(DType::f32, {1, kLength, kHeads});
  params.out = shaped<3>(DType::f32, {1, kLength, kLength});
  return explain_indexer_scores(params, device);
}

std::string describe_plan(const Choice& choice, const Device& device) {
  // In the order of Tunable.
  constexpr std::array kExplain{explain_forward, explain_backward, explain_backward, explain_convolution,
                                explain_indexer};
  const Explanation plan = kExplain[static_cast<int>(choice.kernel)](choice, device);
  std::string text;
  for (const Launch& launch : plan.launches) {
    text +=
        join(name_of(launch.kernel), " ", launch.workgroups, " ", launch.threads, " ", launch.lds_bytes, " ");
  }
  for (const auto& [name, size] : plan.tiles) text += join(name, " ", size, " ");
  return text;
}

}  // namespace

std::string candidate_plans(const Device& device) {
  std::string text;
  for (const Choice& choice : choices_for(device)) {
    for (const Candidate candidate : candidates_for(choice, device)) {
      const Device tuned = with_choices(device, {{name_of(choice), name_of(candidate)}});
      text += join(name_of(choice), "=", name_of(candidate), ": ", describe_plan(choice, tuned), "\n");
    }
  }
  return text;
}

}  // namespace hipattn::host
