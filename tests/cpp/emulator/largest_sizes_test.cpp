// Each op at its largest sizes. Only the ends of a grid run, and memory that they don't touch costs nothing.
#include <list>

#include "emulator/kernel_cache.h"
#include "emulator/options.h"
#include "emulator/probe.h"
#include "emulator/workgroup_runner.h"
#include "hipattn/attention_backward.h"
#include "hipattn/conv1x1.h"
#include "hipattn/indexer.h"
#include "hipattn/kv_cache.h"
#include "host/common/checks.h"
#include "support/backend.h"

namespace hipattn::test {
namespace {

using doctest::Approx;
using doctest::Contains;

constexpr int64_t kMost = host::kMaxCount;
constexpr int64_t kMostAttentionBlocks = kMost / 2;

class GridEnds : public Queue {
 public:
  const Device& device() const override { return device_; }

  void launch(const Launch& launch, const void* args) override {
    constexpr int64_t kEnd = 8;  // a workgroup order may pad each XCD's share
    if (launch.workgroups == 0) return;
    const emulator::LoadedKernel kernel = emulator::load_kernel(launch.kernel, device_.target, options_);
    const emulator::Grid grid{kernel.get(), args, static_cast<unsigned>(launch.workgroups), lanes_of(*this),
                              launch.lds_bytes};
    emulator::WorkgroupRunner runner;
    const emulator::FaultTrap trap = runner.trap_faults();
    for (int64_t workgroup = 0; workgroup < launch.workgroups; ++workgroup) {
      if (workgroup == kEnd) workgroup = std::max(workgroup, launch.workgroups - kEnd);
      runner.run(grid, static_cast<unsigned>(workgroup));
    }
  }

  // Zeros, between unmapped pages.
  void* memory(int64_t bytes) {
    const size_t page = emulator::whole_pages(1), open = emulator::whole_pages(bytes);
    return mappings_.emplace_back(open + 2 * page).open(page, open);
  }

  // A float32 tensor whose last element is `last`.
  template <int Rank>
  TensorView<Rank> tensor(const std::array<int64_t, Rank>& size, float last = 0) {
    TensorView<Rank> view = dense_view<Rank>(nullptr, DType::f32, size);
    view.data = memory(view.numel() * element_bytes(DType::f32));
    last_of(view) = last;
    return view;
  }

  template <class Value = float, int Rank>
  static Value& last_of(const TensorView<Rank>& view) {
    return static_cast<Value*>(view.data)[view.numel() - 1];
  }

  // The last query has one key of score 6 and value 5, and any others have 0 for both.
  AttentionParams attention(int64_t batch, int64_t queries, int64_t heads, int64_t keys, int64_t key_heads) {
    AttentionParams params;
    params.q = tensor<4>({batch, queries, heads, 1}, 2);
    params.k = tensor<4>({batch, keys, key_heads, 1}, 3);
    params.v = tensor<4>({batch, keys, key_heads, 1}, 5);
    params.out = tensor<4>(params.q.size);
    params.lse = tensor<3>({batch, heads, queries});
    params.softmax_state = tensor<4>({batch, heads, queries, 2});
    params.window_left = params.window_right = 0;
    params.key_splits = 1;
    return params;
  }

  void attend(const AttentionParams& params) {
    launch_attention(params, plan_attention(params, device()), nullptr, *this);
    CHECK(last_of(params.out) == Approx(5));
    CHECK(last_of(params.lse) == Approx(6));
  }

  // The last token's score for the last key is 30.
  IndexerInputs indexer(int64_t batch, int64_t tokens, int64_t keys) {
    IndexerInputs inputs;
    inputs.q = tensor<4>({batch, tokens, 1, 1}, 2);
    inputs.k = tensor<3>({batch, keys, 1}, 3);
    inputs.weights = tensor<3>({batch, tokens, 1}, 5);
    return inputs;
  }

  TensorView<2> integer(int64_t value) {
    const auto view = dense_view<2>(memory(sizeof(int32_t)), DType::i32, {1, 1});
    last_of<int32_t>(view) = static_cast<int32_t>(value);
    return view;
  }

 private:
  // So many compute units that no workgroup takes a long walk.
  Device device_ = describe_device(test_queue().device().target, 1 << 24);
  EmulatorOptions options_ = emulator::with_defaults(emulator_options());
  std::list<emulator::Mapping> mappings_;
};

TEST_CASE_FIXTURE(GridEnds, "largest sizes: attention's lengths, forward and backward") {
  const AttentionParams forward = attention(1, kMost, 1, kMost, 1);
  attend(forward);

  AttentionBackwardParams params;
  static_cast<AttentionInputs&>(params) = forward;
  params.out = forward.out;
  params.softmax_state = *forward.softmax_state;
  params.grad_out = tensor<4>(forward.q.size, 7);
  params.grad_lse = tensor<3>(forward.lse.size, 1);
  params.grad_q = tensor<4>(forward.q.size);
  params.grad_k = tensor<4>(forward.k.size);
  params.grad_v = tensor<4>(forward.v.size);
  const AttentionBackwardPlan plan = plan_attention_backward(params, device());
  launch_attention_backward(params, plan, memory(plan.workspace_bytes), *this);
  CHECK(last_of(*params.grad_q) == Approx(3));
  CHECK(last_of(*params.grad_k) == Approx(2));
  CHECK(last_of(*params.grad_v) == Approx(7));
}

TEST_CASE_FIXTURE(GridEnds, "largest sizes: attention's heads and workgroups") {
  attend(attention(1, 1, kMost, 1, 1));
  attend(attention(kMostAttentionBlocks, 1, 1, 1, 1));
  attend(attention(1, 1, kMostAttentionBlocks, 1, kMostAttentionBlocks));
  CHECK_THROWS_WITH_AS(attend(attention(kMostAttentionBlocks + 1, 1, 1, 1, 1)),
                       Contains("the number of workgroups"), InvalidArgument);
}

TEST_CASE_FIXTURE(GridEnds, "largest sizes: a cache that one call fills") {
  KvCacheParams params;
  static_cast<AttentionParams&>(params) = attention(1, 1, 1, kMost, 1);
  params.softmax_state.reset();
  params.new_k = std::exchange(params.k, tensor<4>(params.k.size));
  params.new_v = std::exchange(params.v, tensor<4>(params.v.size));
  params.seqlens_k = dense_view<1>(integer(0).data, DType::i32, {1});
  launch_kv_cache(params, plan_kv_cache(params, device()), nullptr, *this);
  CHECK(last_of(params.v) == 5);
  CHECK(last_of(params.out) == Approx(5));
}

TEST_CASE_FIXTURE(GridEnds, "largest sizes: the convolution's pixels and output channels") {
  constexpr int64_t kSide = int64_t{1} << 15;
  for (const auto& [batch, channels_out, height, width] : {std::array<int64_t, 4>{kMost, 1, 1, 1},
                                                           {1, 1, 1, kMost},
                                                           {2, 2, kSide - 1, kSide},
                                                           {1, kMost, 1, 1}}) {
    Conv1x1Params params;
    params.x = tensor<4>({batch, 1, height, width}, 2);
    params.weight = tensor<2>({channels_out, 1}, 3);
    params.bias = tensor<1>({channels_out}, 1);
    params.out = tensor<4>({batch, channels_out, height, width});
    launch_conv1x1(params, plan_conv1x1(params, device()), nullptr, *this);
    CHECK(last_of(params.out) == 7);
  }
}

TEST_CASE_FIXTURE(GridEnds, "largest sizes: the convolution's gradients") {
  const auto run = [&](int64_t pixels, int64_t channels_out, bool of_weights) {
    Conv1x1BackwardParams params;
    params.x = tensor<4>({1, 8, 1, pixels}, 2);
    params.weight = tensor<2>({channels_out, 8}, 3);
    params.grad_out = tensor<4>({1, channels_out, 1, pixels}, 5);
    if (of_weights) {
      params.grad_weight = tensor<2>(params.weight.size);
      params.grad_bias = tensor<1>({channels_out});
    } else {
      params.grad_x = tensor<4>(params.x.size);
    }
    const Conv1x1BackwardPlan plan = plan_conv1x1_backward(params, device());
    launch_conv1x1_backward(params, plan, memory(plan.workspace_bytes), *this);
    return of_weights ? last_of(*params.grad_weight) + last_of(*params.grad_bias) : last_of(*params.grad_x);
  };
  CHECK(run(kMost, 1, false) == 5 * 3);
  CHECK(run(1, kMost / 16, true) == 5 * 2 + 5);
  CHECK_THROWS_WITH_AS(run(1, kMost / 16 + 1, true), Contains("weight's number of elements"),
                       InvalidArgument);
}

TEST_CASE_FIXTURE(GridEnds, "largest sizes: the indexer's batch, tokens and keys") {
  for (const auto& size : {std::array<int64_t, 3>{kMost, 1, 1}, {1, kMost, 1}, {1, 1, kMost}}) {
    const IndexerScoresParams params{indexer(size[0], size[1], size[2]), tensor<3>(size)};
    launch_indexer_scores(params, plan_indexer_scores(params, device()), nullptr, *this);
    CHECK(last_of(params.out) == 30);
  }
}

TEST_CASE_FIXTURE(GridEnds, "largest sizes: top-k finds the last key") {
  IndexerTopkParams params{indexer(1, 1, kMost), dense_view<3>(integer(0).data, DType::i32, {1, 1, 1})};
  params.k_start = integer(kMost - 100);
  const IndexerPlan plan = plan_indexer_topk(params, device());
  launch_indexer_topk(params, plan, memory(plan.workspace_bytes), *this);
  CHECK(last_of<int32_t>(params.out) == kMost - 1);
}

}  // namespace
}  // namespace hipattn::test
