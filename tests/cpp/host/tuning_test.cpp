// Tuned plans for what the emulator lacks: rocWMMA and wgmma.
#include "host/common/tuning.h"

#include <doctest/doctest.h>

#include <set>

#include "hipattn/attention_backward.h"
#include "hipattn/conv1x1.h"
#include "hipattn/indexer.h"

namespace hipattn::test {
namespace {

Device h100() {
  Device device = describe_device("sm_90", 132);
  device.has_rocwmma = device.is_specialized = true;
  return device;
}

std::string kernel_for(const host::Choice& choice, const Device& device) {
  if (choice.kernel == host::Tunable::conv1x1) {
    Conv1x1Params params;
    params.x = params.out = dense_view<4>(nullptr, choice.dtype, {33, 512, 32, 32});
    params.weight = dense_view<2>(nullptr, choice.dtype, {512, 512});
    return name_of(plan_conv1x1(params, device).product.kernel);
  }
  const auto heads = dense_view<4>(nullptr, choice.dtype, {1, 4096, 33, choice.size});
  if (choice.kernel == host::Tunable::forward) {
    AttentionParams params;
    params.q = params.k = params.v = params.out = heads;
    params.lse = dense_view<3>(nullptr, DType::f32, {1, 33, 4096});
    return name_of(plan_attention(params, device).forward.kernel);
  }
  AttentionBackwardParams params;
  params.q = params.k = params.v = params.out = params.grad_out = heads;
  params.out_residual = params.grad_q = params.grad_k = params.grad_v = heads;
  params.softmax_state = dense_view<4>(nullptr, DType::f32, {1, 33, 4096, 2});
  const AttentionBackwardPlan plan = plan_attention_backward(params, device);
  return name_of((choice.kernel == host::Tunable::dq ? plan.queries : plan.keys).kernel);
}

TEST_CASE("tuning: on Hopper, only the default is a wgmma kernel, and no two candidates are alike") {
  for (const host::Choice& choice : host::choices_for(h100())) {
    if (choice.kernel == host::Tunable::indexer) continue;
    std::set<std::string> kernels;
    for (const host::Candidate candidate : host::candidates_for(choice, h100())) {
      const std::string kernel =
          kernel_for(choice, host::with_choices(h100(), {{name_of(choice), name_of(candidate)}}));
      INFO(name_of(choice), " ", kernel);
      CHECK(kernels.insert(kernel).second);
      CHECK((kernel.rfind("Hopper", 0) == 0) == (candidate == host::Candidate::standard));
    }
    CHECK(kernels.size() >= 3);
  }
}

IndexerScoresParams indexer_params(DType dtype, int64_t head_size) {
  IndexerScoresParams params;
  params.q = dense_view<4>(nullptr, dtype, {1, 16, 64, head_size});
  params.k = dense_view<3>(nullptr, dtype, {1, 300, head_size});
  params.weights = dense_view<3>(nullptr, DType::f32, {1, 16, 64});
  params.out = dense_view<3>(nullptr, DType::f32, {1, 16, 300});
  return params;
}

TEST_CASE("tuning: rocWMMA serves the indexer's calls of its type and size, unless a path is forced") {
  Device device = host::with_choices(describe_device("gfx1201", 32), {{"indexer-128-bf16", "rocwmma"}});
  const IndexerScoresParams params = indexer_params(DType::bf16, 128);
  CHECK(plan_indexer_scores(params, device).path == KernelPath::matrix);

  device.has_rocwmma = true;
  const Explanation plan = explain_indexer_scores(params, device);
  CHECK(plan.path == KernelPath::rocwmma);
  CHECK(plan.passed_over.front().second == "tuning found rocWMMA faster on this device");
  CHECK(plan_indexer_scores(params, device, KernelPath::matrix).path == KernelPath::matrix);
  CHECK(plan_indexer_scores(params, device, KernelPath::portable).path == KernelPath::matrix);
  CHECK(plan_indexer_scores(params, device, KernelPath::scalar).path == KernelPath::scalar);
  for (const auto& other :
       {indexer_params(DType::f16, 128), indexer_params(DType::bf16, 64), indexer_params(DType::bf16, 256)}) {
    CHECK(plan_indexer_scores(other, device).path == KernelPath::matrix);
  }
}

TEST_CASE("tuning: the candidates' plans follow the kernels that a build has, and not the choices made") {
  const std::string plans = host::candidate_plans(h100());
  CHECK(host::candidate_plans(host::with_choices(h100(), {{"conv1x1-f16", "short"}})) == plans);
  for (bool Device::* feature : {&Device::has_rocwmma, &Device::is_specialized}) {
    Device other = h100();
    other.*feature = false;
    CHECK(host::candidate_plans(other) != plans);
  }
  // Their kernels have the same names, and other tiles.
  CHECK(host::candidate_plans(describe_device("gfx942", 256)) !=
        host::candidate_plans(describe_device("gfx950", 256)));
}

}  // namespace
}  // namespace hipattn::test
