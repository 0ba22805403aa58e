#include <doctest/doctest.h>
#include <numeric>

#include "hipattn/error.h"
#include "hipattn/indexer.h"
#include "host/dry_run.h"

namespace hipattn {
namespace {

using doctest::Contains;

Device device_named(const char* name) { return describe_device(name, 100); }

IndexerScoresParams scores_of(DType dtype, int64_t batch, int64_t tokens, int64_t keys,
                              int64_t head_size = 128) {
  IndexerScoresParams params;
  params.q = dense_view<4>(nullptr, dtype, {batch, tokens, 64, head_size});
  params.k = dense_view<3>(nullptr, dtype, {batch, keys, head_size});
  params.weights = dense_view<3>(nullptr, DType::f32, {batch, tokens, 64});
  params.out = dense_view<3>(nullptr, DType::f32, {batch, tokens, keys});
  return params;
}

IndexerTopkParams topk_of(int64_t batch, int64_t tokens, int64_t keys, int64_t topk) {
  return {scores_of(DType::bf16, batch, tokens, keys),
          dense_view<3>(nullptr, DType::i32, {batch, tokens, topk})};
}

std::string kernel_on(const char* target, const IndexerScoresParams& params) {
  return name_of(plan_indexer_scores(params, device_named(target)).scores.kernel);
}

TEST_CASE("indexer plan: takes the matrix units wherever they keep the accuracy") {
  CHECK(kernel_on("gfx1151", scores_of(DType::bf16, 1, 9, 99)) ==
        "PipelinedIndexerScores<bf16, matrix, 128, 0>");
  CHECK(kernel_on("gfx90a", scores_of(DType::f16, 1, 9, 99, 64)) ==
        "PipelinedIndexerScores<f16, matrix, 64, 0>");
  CHECK(kernel_on("gfx1030", scores_of(DType::f16, 1, 9, 99, 129)) == "IndexerScores<f16, scalar, 256, 0>");
  IndexerScoresParams f32 = scores_of(DType::f32, 1, 9, 99);
  CHECK(kernel_on("gfx942", f32) == "IndexerScores<f32, matrix, 128, 0>");
  CHECK(kernel_on("gfx1201", f32) == "IndexerScores<f32, scalar, 128, 0>");
  f32.round_to_half = true;
  CHECK(kernel_on("gfx942", f32) == "PipelinedIndexerScores<f16, matrix, 128, 1>");
  CHECK(kernel_on("gfx1030", f32) == "IndexerScores<f32, scalar, 128, 0>");
}

TEST_CASE("indexer plan: fp8 units take their own format, and all else is widened") {
  const std::string widened = "PipelinedIndexerScores<f16, matrix, 128, 2>";
  const IndexerScoresParams fn = scores_of(DType::e4m3fn, 1, 9, 99);
  IndexerScoresParams fnuz = scores_of(DType::e4m3fnuz, 1, 9, 99);
  for (const char* target : {"gfx950", "gfx1201", "sm_90"}) {
    CHECK(kernel_on(target, fn) == "PipelinedIndexerScores<e4m3fn, matrix, 128, 0>");
    CHECK(kernel_on(target, fnuz) == widened);
  }
  for (const char* target : {"gfx90a", "gfx942", "gfx1151"}) CHECK(kernel_on(target, fn) == widened);
  CHECK(kernel_on("gfx942", fnuz) == "PipelinedIndexerScores<e4m3fnuz, matrix, 128, 0>");
  fnuz.q.dtype = DType::e4m3fn;
  CHECK(kernel_on("gfx942", fnuz) == widened);
}

TEST_CASE("indexer plan: unaligned tensors take the general main loop") {
  IndexerScoresParams params = scores_of(DType::bf16, 1, 9, 99, 64);
  params.q.stride[2] += 1;
  CHECK(kernel_on("gfx942", params) == "IndexerScores<bf16, matrix, 128, 0>");
  params = scores_of(DType::bf16, 1, 9, 99);
  params.k.stride[1] += 1;
  CHECK(kernel_on("gfx942", params) == "IndexerScores<bf16, matrix, 128, 0>");
  params.k.stride[1] += 1;
  CHECK(kernel_on("gfx942", params) == "PipelinedIndexerScores<bf16, matrix, 128, 0>");
  CHECK(kernel_on("sm_80", params) == "IndexerScores<bf16, matrix, 128, 0>");
}

TEST_CASE("indexer plan: explain names what the pipelined kernel lacks") {
  const auto lacks = [](const IndexerScoresParams& params) {
    const auto unsupported = explain_indexer_scores(params, device_named("gfx942")).unsupported;
    return unsupported.empty() ? std::string() : std::string(unsupported.front().second);
  };
  CHECK(lacks(scores_of(DType::f32, 1, 9, 99)) == "float32 without round_to_half");
  CHECK(lacks(scores_of(DType::bf16, 1, 9, 99, 136)) == "head sizes over 128");
  IndexerScoresParams params = scores_of(DType::bf16, 1, 9, 99);
  CHECK(lacks(params).empty());
  params.k.stride[1] += 1;
  CHECK(lacks(params) == "unaligned keys");
}

TEST_CASE("indexer plan: a pipelined plan serves unaligned tensors too, with the general kernel") {
  struct : test::DryQueue {
    void launch(const Launch& launch, const void* /*args*/) override { last = launch; }
    Launch last;
  } queue;
  IndexerScoresParams params = scores_of(DType::bf16, 1, 9, 99);
  for (void** data : {&params.q.data, &params.k.data, &params.weights.data, &params.out.data}) {
    *data = test::new_address();
  }
  const IndexerPlan plan = plan_indexer_scores(params, queue.gpu);
  launch_indexer_scores(params, plan, nullptr, queue);
  CHECK(name_of(queue.last.kernel) == "PipelinedIndexerScores<bf16, matrix, 128, 0>");

  params.q.stride[2] += 1;
  launch_indexer_scores(params, plan, nullptr, queue);
  CHECK(name_of(queue.last.kernel) == "IndexerScores<bf16, matrix, 128, 0>");
  CHECK(queue.last.lds_bytes == plan_indexer_scores(params, queue.gpu).scores.lds_bytes);
}

TEST_CASE("indexer plan: a workgroup takes no more tokens than it can hold the weights of") {
  IndexerScoresParams params = scores_of(DType::bf16, 1, 8192, 65536);
  params.q = dense_view<4>(nullptr, DType::bf16, {1, 8192, 130, 128});
  params.weights = dense_view<3>(nullptr, DType::f32, {1, 8192, 130});
  CHECK(plan_indexer_scores(params, device_named("gfx942")).workgroup_tokens == 2048 / 160);
}

Device hopper() {
  Device device = device_named("sm_90");
  device.is_specialized = true;
  device.compute_units = 132;
  return device;
}

TEST_CASE("indexer plan: the portable path leaves Hopper's kernel out") {
  const IndexerPlan plan =
      plan_indexer_scores(scores_of(DType::bf16, 1, 4096, 999, 128), hopper(), KernelPath::portable);
  CHECK(plan.path == KernelPath::matrix);
  CHECK(std::string(plan.scores.kernel.body).find("Hopper") == std::string::npos);
}

TEST_CASE("indexer plan: Hopper takes the same kernel in prefill and in decode") {
  const auto kernel = [&](DType dtype, int64_t tokens, int64_t head_size) {
    return name_of(plan_indexer_scores(scores_of(dtype, 1, tokens, 999, head_size), hopper()).scores.kernel);
  };
  for (const int64_t tokens : {1, 4096}) {
    CHECK(kernel(DType::e4m3fn, tokens, 128) == "PipelinedIndexerScores<e4m3fn, matrix, 128, 0>");
    CHECK(kernel(DType::bf16, tokens, 64) == "HopperIndexerScores<bf16, matrix, 64, 0>");
    CHECK(kernel(DType::bf16, tokens, 129) == "IndexerScores<bf16, matrix, 256, 0>");
    CHECK(kernel(DType::e4m3fnuz, tokens, 128) == "PipelinedIndexerScores<f16, matrix, 128, 2>");
  }
}

TEST_CASE("indexer plan: Hopper's kernel has features that the pipelined one lacks") {
  IndexerScoresParams params = scores_of(DType::bf16, 1, 9, 99);
  params.q.size[2] = params.weights.size[2] = 3000;
  params.q.stride[2] += 1;
  params.k.stride[1] += 1;
  CHECK(name_of(plan_indexer_scores(params, hopper()).scores.kernel) ==
        "HopperIndexerScores<bf16, matrix, 128, 0>");
}

TEST_CASE("indexer plan: Hopper's fp8 units must be asked for") {
  for (const int64_t tokens : {1, 4096}) {
    IndexerScoresParams params = scores_of(DType::e4m3fn, 1, tokens, 999);
    params.use_fast_accum = true;
    CHECK(name_of(plan_indexer_scores(params, hopper()).scores.kernel) ==
          "HopperIndexerScores<e4m3fn, matrix, 128, 0>");
  }
}

TEST_CASE("indexer plan: a packed k takes the general kernel, on Hopper too") {
  IndexerScoresParams params = scores_of(DType::e4m3fn, 1, 1, 999);
  params.k = dense_view<3>(nullptr, DType::e4m3fn, {333, 3, 132});
  params.is_packed = params.use_fast_accum = true;
  CHECK_THROWS_WITH_AS(kernel_on("gfx950", params), Contains("no block_table"), InvalidArgument);
  params.block_table = dense_view<2>(nullptr, DType::i32, {1, 333});
  params.paged_keys = 999;
  for (const Device& device : {hopper(), device_named("gfx950")})
    CHECK(name_of(plan_indexer_scores(params, device).scores.kernel) ==
          "IndexerScores<e4m3fn, matrix, 128, 0>");

  params.k.size = {1, 1 << 24, 132};
  CHECK_THROWS_WITH_AS(kernel_on("gfx950", params), Contains("bytes in a packed page"), InvalidArgument);
  params.k.size = {333, 3, 131};
  CHECK_THROWS_WITH_AS(kernel_on("gfx950", params), Contains("head size + 4"), InvalidArgument);
}

int64_t tile_keys(const IndexerScoresParams& params, const Device& device) {
  return explain_indexer_scores(params, device).tiles.front().second;
}

TEST_CASE("indexer plan: Hopper's tiles fit its registers, and its groups a wave's lanes") {
  for (const int64_t batch : {1, 7, 131, 1000}) {
    for (const int64_t tokens : {1, 5, 33, 800, 4097}) {
      for (const int64_t keys : {1, 129, 2048, 70001}) {
        for (const int sight : {0, 1, 2}) {
          IndexerScoresParams params = scores_of(DType::bf16, batch, tokens, keys);
          params.causal = sight == 1;
          if (sight == 2) params.k_start = dense_view<2>(nullptr, DType::i32, {batch, tokens});
          const IndexerPlan plan = plan_indexer_scores(params, hopper());
          const int64_t tile = tile_keys(params, hopper());
          INFO(batch, " x ", tokens, " x ", keys, ", sight ", sight);
          CHECK((tile % 128 == 0 && tile >= 128 && tile <= 512));
          CHECK((plan.workgroup_tokens >= 1 && plan.workgroup_tokens <= 32));
          CHECK((plan.key_splits >= 1 && (plan.key_splits - 1) * tile < keys));
          CHECK((plan.scores.workgroups >= 1 && plan.scores.workgroups <= 132));
        }
      }
    }
  }
}

TEST_CASE("indexer plan: on Hopper, a lone long sequence spreads over the workgroups") {
  for (const int64_t batch : {32, 131, 132}) {
    IndexerScoresParams params = scores_of(DType::bf16, batch, 1, 1 << 17);
    params.k_end = dense_view<2>(nullptr, DType::i32, {batch, 1});
    const int64_t workgroups = plan_indexer_scores(params, hopper()).scores.workgroups;
    CHECK(workgroups >= 130);
    CHECK(std::gcd(workgroups, batch) == 1);
  }
}

TEST_CASE("indexer plan: a forced path is used, or refused with the reason") {
  Device device = device_named("gfx1201");
  const IndexerScoresParams params = scores_of(DType::bf16, 1, 9, 99);
  CHECK_THROWS_WITH_AS(plan_indexer_scores(params, device, KernelPath::rocwmma), Contains("no rocWMMA"),
                       DeviceError);
  device.has_rocwmma = true;
  CHECK(name_of(plan_indexer_scores(params, device, KernelPath::rocwmma).scores.kernel) ==
        "IndexerRocwmma<bf16, rocwmma, 128, 0>");
  CHECK(explain_indexer_scores(params, device).passed_over.back().second ==
        "it runs only when forced, or chosen by tuning");
  for (const KernelPath path : {KernelPath::matrix, KernelPath::rocwmma}) {
    CHECK_THROWS_WITH_AS(plan_indexer_scores(scores_of(DType::f32, 1, 9, 99), device, path),
                         Contains("round_to_half"), DeviceError);
  }
}

TEST_CASE("indexer plan: every kernel fits its target's LDS") {
  for (const char* target :
       {"gfx908", "gfx90a", "gfx942", "gfx950", "gfx1030", "gfx1151", "gfx1201", "sm_80"}) {
    const Device device = device_named(target);
    for (const DType dtype : {DType::bf16, DType::f32, DType::e4m3fn, DType::e4m3fnuz}) {
      for (const int head_size : {64, 128, 256}) {
        IndexerScoresParams params = scores_of(dtype, 1, 9, 99, head_size);
        for (const auto& [path, rounds] :
             {std::pair(KernelPath::automatic, false), std::pair(KernelPath::automatic, true),
              std::pair(KernelPath::scalar, false)}) {
          params.round_to_half = rounds;
          CHECK(plan_indexer_scores(params, device, path).scores.lds_bytes <= lds_limit(device.family));
        }
      }
    }
  }
}

TEST_CASE("indexer plan: workgroups fill the device, in prefill and in decode") {
  const Device device = device_named("gfx942");
  const IndexerPlan prefill = plan_indexer_scores(scores_of(DType::bf16, 1, 4096, 65536), device);
  CHECK(prefill.workgroup_tokens == 32);
  CHECK(prefill.tail_groups == 0);
  CHECK(prefill.scores.workgroups == 4096 / 32 * (65536 / 256));
  const IndexerPlan few_rounds = plan_indexer_scores(scores_of(DType::bf16, 1, 4096, 2560), device);
  CHECK(few_rounds.workgroup_tokens == 32);
  CHECK(few_rounds.tail_groups * few_rounds.key_splits == device.compute_units);
  CHECK(few_rounds.scores.workgroups == (4096 / 32 + 3 * few_rounds.tail_groups) * (2560 / 256));
  const IndexerPlan decode = plan_indexer_scores(scores_of(DType::bf16, 1, 1, 1 << 20), device);
  CHECK(decode.scores.workgroups >= 2 * device.compute_units);
  CHECK(decode.key_splits < (1 << 20) / 256);
}

TEST_CASE("indexer plan: one more key starts no new round of workgroups") {
  const Device device = device_named("gfx942");
  const int room = 2 * device.compute_units;
  for (const int64_t keys : {20 * 8 * 256, 20 * 8 * 256 + 1})
    CHECK(plan_indexer_scores(scores_of(DType::bf16, 10, 1, keys), device).scores.workgroups == room);
}

TEST_CASE("indexer plan: empty calls launch nothing, but top-k of no keys still writes its -1") {
  const Device device = device_named("gfx1201");
  for (const auto& [batch, tokens, keys] : {std::array{0, 3, 5}, std::array{2, 0, 5}, std::array{2, 3, 0}}) {
    CHECK(explain_indexer_scores(scores_of(DType::f16, batch, tokens, keys), device).launches.empty());
  }
  CHECK(explain_indexer_topk(topk_of(2, 3, 5, 0), device).launches.empty());
  const IndexerPlan plan = plan_indexer_topk(topk_of(2, 3, 0, 4), device);
  CHECK(plan.scores.workgroups == 0);
  REQUIRE(plan.selects.size() == 1);
  CHECK(plan.selects[0].workgroups == 6);
}

TEST_CASE("indexer plan: top-k's workspace is bounded, and holds at least one row") {
  const Device device = device_named("gfx942");
  CHECK(plan_indexer_topk(topk_of(1, 8192, 131072, 2048), device).workspace_bytes == 128 << 20);
  CHECK(plan_indexer_topk(topk_of(1000, 2, 131072, 2048), device).workspace_bytes <= 128 << 20);
  for (const int64_t keys : {1 << 20, 1 << 24, (1 << 25) - 9, 1 << 25})
    CHECK(plan_indexer_topk(topk_of(1, 32, keys, 2048), device).workspace_bytes <= 128 << 20);
  const IndexerPlan longest = plan_indexer_topk(topk_of(2, 3, 1 << 26, 8), device);
  CHECK(longest.window_batches * longest.window_tokens == 1);
  CHECK(longest.workspace_bytes >= 1 << 28);
}

TEST_CASE("indexer plan: top-k shares rows only where they are few, and much longer than the lists") {
  const auto workgroups = [](int64_t tokens, int64_t keys, int64_t topk) {
    std::vector<int64_t> counts;
    for (const Launch& launch :
         plan_indexer_topk(topk_of(1, tokens, keys, topk), device_named("gfx942")).selects)
      counts.push_back(launch.workgroups);
    return counts;
  };
  CHECK(workgroups(1, 131072, 2048) == std::vector<int64_t>{8, 1});
  CHECK(workgroups(3, 131072, 512) == std::vector<int64_t>{48, 3});
  CHECK(workgroups(1, 1 << 20, 2048) == std::vector<int64_t>{64, 8, 1});
  CHECK(workgroups(200, 131072, 2048) == std::vector<int64_t>{200});
  CHECK(workgroups(1, 16384, 2048) == std::vector<int64_t>{1});
  CHECK(workgroups(1, 131072, 70000) == std::vector<int64_t>{1});
}

TEST_CASE("indexer plan: bad parameters are named") {
  const auto refuses = [](const char* words, const auto& spoil) {
    IndexerScoresParams params = scores_of(DType::bf16, 2, 3, 5);
    spoil(params);
    CHECK_THROWS_WITH_AS(plan_indexer_scores(params, device_named("gfx942")), Contains(words),
                         InvalidArgument);
  };
  refuses("q must be", [](auto& params) { params.q.dtype = DType::i32; });
  refuses("k must be bf16", [](auto& params) { params.k.dtype = DType::e4m3fn; });
  refuses("k must have shape [batch, keys, head size] = [2, 5, 128]",
          [](auto& params) { params.k.size[0] = 1; });
  refuses("head size 257", [](auto& params) { params.q.size[3] = 257; });
  refuses("weights must have shape", [](auto& params) { params.weights.size[2] = 8; });
  refuses("ratio must be at least 1", [](auto& params) { params.ratio = 0; });
  refuses("k_end must be i32",
          [](auto& params) { params.k_end = dense_view<2>(nullptr, DType::i64, {2, 3}); });
  refuses("k_scale must have shape",
          [](auto& params) { params.k_scale = dense_view<2>(nullptr, DType::f32, {2, 3}); });
  refuses("no block_table", [](auto& params) { params.paged_keys = 5; });
  refuses("is_shuffled is set, but there is no block_table", [](auto& params) { params.is_shuffled = true; });
  refuses("out must have shape", [](auto& params) { params.out.size[2] = 4; });
  refuses("the number of keys", [](auto& params) { params.k.size[1] = int64_t{1} << 31; });
}

}  // namespace
}  // namespace hipattn
