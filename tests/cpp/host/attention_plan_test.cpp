// Attention's plans, which need no device.
#include <doctest/doctest.h>

#include <set>
#include <tuple>
#include <vector>

#include "hip/attention/args.h"
#include "hip/attention/forward_tiles.h"
#include "hipattn/attention_backward.h"
#include "host/dry_run.h"

namespace hipattn::test {
namespace {

AttentionParams params_for(DType dtype, int64_t batch, int64_t heads, int64_t key_heads, int64_t queries,
                           int64_t keys, int64_t head_size) {
  AttentionParams params;
  params.q = params.out = dense_view<4>(nullptr, dtype, {batch, queries, heads, head_size});
  params.k = params.v = dense_view<4>(nullptr, dtype, {batch, keys, key_heads, head_size});
  params.lse = dense_view<3>(nullptr, DType::f32, {batch, heads, queries});
  return params;
}

AttentionBackwardParams backward_of(const AttentionParams& forward) {
  AttentionBackwardParams params;
  static_cast<AttentionInputs&>(params) = forward;
  params.out = params.grad_out = forward.out;
  if (forward.q.dtype != DType::f32) params.out_residual = forward.out;
  const auto& [batch, heads, queries] = forward.lse.size;
  params.softmax_state = dense_view<4>(nullptr, DType::f32, {batch, heads, queries, 2});
  params.grad_q = forward.q;
  params.grad_k = params.grad_v = forward.k;
  return params;
}

Device mi300() { return describe_device("gfx942", 304); }

TEST_CASE("attention plan: every launch fits its device, in whole waves") {
  for (const char* name :
       {"gfx90a", "gfx942", "gfx950", "gfx908", "gfx1030", "gfx1151", "gfx1201", "sm_86"}) {
    const Device device = describe_device(name, 40);
    for (const DType dtype : {DType::f16, DType::bf16, DType::f32}) {
      for (int64_t head_size = 8; head_size <= kMaxAttentionHeadSize; head_size += 8) {
        for (const int64_t queries : {1, 4096}) {
          const AttentionParams params = params_for(dtype, 1, 8, 2, queries, 4096, head_size);
          const AttentionBackwardPlan backward = plan_attention_backward(backward_of(params), device);
          for (const Launch& launch :
               {plan_attention(params, device).forward, backward.queries, backward.keys}) {
            INFO(device.target, " ", name_of(launch.kernel));
            REQUIRE((launch.workgroups > 0 && launch.threads % wave_size(device.family) == 0 &&
                     launch.lds_bytes <= lds_limit(device.family)));
          }
        }
      }
    }
  }
}

Device h100() {
  Device device = describe_device("sm_90", 132);
  device.is_specialized = true;
  return device;
}

TEST_CASE("attention plan: Hopper's kernel follows the head size, and how the rows fill the device") {
  const auto kernel = [](int64_t heads, int64_t queries, int64_t head_size) {
    return name_of(plan_attention(params_for(DType::f16, 1, heads, heads, queries, 999, head_size), h100())
                       .forward.kernel);
  };
  CHECK(kernel(132, 256, 59) == "HopperAttentionForward<f16, matrix, 64, 4>");
  CHECK(kernel(132, 384, 59) == "HopperAttentionForward<f16, matrix, 64, 2>");
  CHECK(kernel(132, 1025, 59) == "HopperAttentionForward<f16, matrix, 64, 4>");
  CHECK(kernel(132, 256, 200) == "HopperAttentionForward<f16, matrix, 256, 2>");
  CHECK(kernel(132, 256, 20) == "HopperAttentionForward<f16, matrix, 32, 4>");
  CHECK(kernel(132, 1, 20) == "HopperCompactForward<f16, matrix, 64, 0>");
  CHECK(kernel(2, 256, 100) == "HopperCompactForward<f16, matrix, 128, 0>");
  CHECK(kernel(132, 1, 200) == "AttentionForward<f16, matrix, 256, 0>");
  CHECK(kernel(132, 256, 300) == "AttentionForward<f16, matrix, 512, 1>");
  CHECK(kernel(132, 1, 300) == "AttentionForward<f16, matrix, 512, 0>");
}

TEST_CASE("attention plan: Hopper copies an operand that runs along its positions as it lies") {
  for (const auto operand : {&AttentionParams::q, &AttentionParams::k, &AttentionParams::v}) {
    AttentionParams params = params_for(DType::f16, 1, 132, 132, 256, 999, 64);
    (params.*operand).stride = {0, 1, int64_t{999} * 64, 999};
    CHECK(name_of(plan_attention(params, h100()).forward.kernel) ==
          "HopperAttentionForward<f16, matrix, 64, 5>");
  }
}

TEST_CASE(
    "attention plan: the scalar product splits keys where a round of workgroups would be nearly empty") {
  const auto splits = [](int64_t heads) {
    return plan_attention(params_for(DType::f32, 1, heads, heads, 64, 4096, 64), h100()).key_splits;
  };
  constexpr int64_t kRound = int64_t{3} * 132;
  CHECK(splits(kRound) == 1);
  CHECK(splits(kRound + 1) > 1);
  CHECK(splits(10 * kRound + 1) == 1);

  AttentionParams packed = params_for(DType::f32, 1, 8, 8, 1600, 1600, 64);
  packed.offsets_q = packed.offsets_k = dense_view<1>(nullptr, DType::i32, {51});
  CHECK(plan_attention(packed, h100()).key_splits == 1);
}

TEST_CASE(
    "attention plan: Hopper decodes with a workgroup for each compute unit, unless lengths may differ") {
  AttentionParams params = params_for(DType::f16, 4, 32, 8, 1, 32768, 128);
  CHECK(plan_attention(params, h100()).key_splits == 4);
  params.seqlens_k = dense_view<1>(nullptr, DType::i32, {4});
  CHECK(plan_attention(params, h100()).key_splits == 12);
}

TEST_CASE("attention plan: on the portable path, Hopper plans as a GPU without wgmma does") {
  const auto launches = [](const Explanation& plan) {
    std::vector<std::tuple<std::string, int64_t, bool>> all;
    all.reserve(plan.launches.size());
    for (const Launch& each : plan.launches)
      all.emplace_back(name_of(each.kernel), each.workgroups, each.starts_early);
    return all;
  };
  const Device plain = describe_device("sm_90", 132);
  for (const int64_t queries : {1, 4096}) {
    const AttentionParams params = params_for(DType::f16, 4, 32, 8, queries, 32768, 128);
    const auto forward = launches(explain_attention(params, h100(), KernelPath::portable));
    CHECK(forward == launches(explain_attention(params, plain)));
    CHECK(forward != launches(explain_attention(params, h100())));
    CHECK(launches(explain_attention_backward(backward_of(params), h100(), KernelPath::portable)) ==
          launches(explain_attention_backward(backward_of(params), plain)));
  }
}

TEST_CASE("attention plan: backward's pipeline takes a large softcap only with wide heads") {
  const auto explain = [](int64_t head_size, float softcap) {
    AttentionBackwardParams params = backward_of(params_for(DType::bf16, 8, 32, 32, 4096, 4096, head_size));
    params.softcap = softcap;
    return explain_attention_backward(params, mi300());
  };
  CHECK(name_of(explain(128, 50).launches.back().kernel) ==
        "AttentionBackwardPipeline<bf16, matrix, 128, 2>");
  const Explanation narrow = explain(128, 500);
  CHECK(name_of(narrow.launches.back().kernel) == "AttentionBackward<bf16, matrix, 128, 0>");
  REQUIRE(narrow.unsupported.size() == 1);
  CHECK(narrow.unsupported[0].second == "a softcap over 128");

  const Explanation wide = explain(256, 500);
  CHECK(name_of(wide.launches.back().kernel) == "AttentionBackwardPipeline<bf16, matrix, 256, 0>");
  CHECK(wide.unsupported.empty());
}

TEST_CASE("attention plan: a mask is mapped where that pays, once for all that it is broadcast to") {
  const auto plan_for = [](int64_t batch, int64_t length) {
    AttentionParams params = params_for(DType::bf16, batch, 32, 8, length, length, 128);
    params.mask = {{nullptr, DType::boolean, {batch, 32, length, length}, {0, 0, length, 1}}};
    return plan_attention(params, mi300());
  };
  CHECK(plan_for(1, 128).mask_map.workgroups == 0);
  const AttentionPlan plan = plan_for(4, 4096);
  CHECK(plan.tile_order.workgroups == 1);
  CHECK(plan.workspace_bytes == 64 * 64 + 4 * 128);
  CHECK_FALSE(plan.unpacks_heads);
}

TEST_CASE("attention plan: a launch starts early only behind a kernel that it knows how to await") {
  const AttentionParams decode = params_for(DType::f16, 1, 8, 8, 1, 32768, 128);
  CHECK(plan_attention(decode, h100()).merge.starts_early);
  CHECK_FALSE(plan_attention(decode, describe_device("sm_90", 132)).merge.starts_early);
  CHECK_FALSE(plan_attention(decode, mi300()).merge.starts_early);

  AttentionBackwardParams backward = backward_of(params_for(DType::f16, 1, 8, 8, 4096, 4096, 128));
  CHECK(plan_attention_backward(backward, h100()).queries.starts_early);
  backward.grad_k = backward.grad_v = std::nullopt;
  CHECK_FALSE(plan_attention_backward(backward, h100()).queries.starts_early);
}

TEST_CASE(
    "attention plan: the path follows the type and the target, and a forced one is refused with its reason") {
  const AttentionParams half = params_for(DType::f16, 1, 1, 1, 8, 8, 64);
  const Device gfx1030 = describe_device("gfx1030", 40);
  CHECK(plan_attention(half, mi300()).path == KernelPath::matrix);
  CHECK(plan_attention(half, mi300(), KernelPath::scalar).path == KernelPath::scalar);
  CHECK(plan_attention(params_for(DType::f32, 1, 1, 1, 8, 8, 64), mi300()).path == KernelPath::matrix);
  CHECK(plan_attention(half, gfx1030).path == KernelPath::scalar);
  CHECK(plan_attention(params_for(DType::f32, 1, 1, 1, 8, 8, 64), describe_device("gfx1100", 48)).path ==
        KernelPath::scalar);
  CHECK_THROWS_WITH_AS(plan_attention(half, gfx1030, KernelPath::matrix),
                       doctest::Contains("no matrix units"), DeviceError);
  CHECK_THROWS_WITH_AS(plan_attention(half, mi300(), KernelPath::rocwmma),
                       doctest::Contains("only indexer_scores"), DeviceError);
}

TEST_CASE(
    "attention plan: keys are split only when the device would idle, and only then is there workspace") {
  const AttentionPlan decode = plan_attention(params_for(DType::bf16, 1, 32, 8, 1, 32768, 128), mi300());
  CHECK(decode.forward.workgroups >= mi300().compute_units);
  CHECK(decode.workspace_bytes == int64_t{decode.key_splits} * 32 * (128 + 2) * 4);
  const AttentionPlan prefill = plan_attention(params_for(DType::bf16, 2, 32, 8, 4096, 4096, 128), mi300());
  CHECK(prefill.key_splits == 1);
  CHECK(prefill.workspace_bytes == 0);
}

// Eight sequences in pages of 16, with room for 32,768 keys each.
AttentionParams packed_step(DType cache, int64_t queries, int64_t head_size) {
  AttentionParams params = params_for(DType::bf16, 1, 32, 8, queries, 16, head_size);
  params.k = params.v = dense_view<4>(nullptr, cache, {999, 16, 8, head_size});
  params.offsets_q = dense_view<1>(nullptr, DType::i32, {9});
  params.seqlens_k = dense_view<1>(nullptr, DType::i32, {8});
  params.block_table = dense_view<2>(nullptr, DType::i32, {8, 2048});
  return params;
}

std::vector<int> forward_variants(const AttentionParams& params, const Device& device) {
  std::vector<int> variants;
  for (const Launch& launch : explain_attention(params, device).launches) {
    if (std::string(launch.kernel.body) == "AttentionForward") variants.push_back(launch.kernel.variant);
  }
  return variants;
}

TEST_CASE("attention plan: a packed step's kernels follow its rows, its head size and its cache's type") {
  using namespace kernels;
  using Variants = std::vector<int>;
  for (const Device& device : {mi300(), describe_device("gfx1151", 40), h100()}) {
    INFO(device.target);
    const auto variants = [&](DType cache, int64_t queries, int64_t head_size) {
      return forward_variants(packed_step(cache, queries, head_size), device);
    };
    CHECK(variants(DType::bf16, 8, 128) == Variants{kDecodeForward});
    CHECK(variants(DType::e4m3fn, 8, 256) == Variants{kE4m3fnDecodeForward});
    CHECK(variants(DType::bf16, 4096, 64) == Variants{kPagedForward, kDecodeForward});
    CHECK(variants(DType::e4m3fnuz, 4096, 128) == Variants{kFp8PagedForward, kE4m3fnuzDecodeForward});
    CHECK(variants(DType::bf16, 4096, 256) == Variants{kPagedForward, kDecodeForward});
    CHECK(variants(DType::e4m3fn, 8, 512) == Variants{kGeneralForward});
  }
}

TEST_CASE("attention plan: a dense cache gets a list if its longest sequence could leave the device idle") {
  const auto is_listed = [](int64_t queries) {
    AttentionParams params = params_for(DType::bf16, 64, 64, 8, queries, 32768, 128);
    params.is_cache = true;
    params.seqlens_k = dense_view<1>(nullptr, DType::i32, {64});
    return plan_attention(params, mi300()).work_list.workgroups > 0;
  };
  CHECK(is_listed(1));
  CHECK(is_listed(32));
  CHECK_FALSE(is_listed(2048));
}

TEST_CASE("attention plan: with one split, the other sequences don't choose a sequence's kernel") {
  AttentionParams few = packed_step(DType::bf16, 8, 128), many = packed_step(DType::bf16, 4096, 128);
  few.key_splits = many.key_splits = 1;
  CHECK(forward_variants(few, mi300()) == forward_variants(many, mi300()));
  CHECK(plan_attention(few, mi300()).merge.workgroups == 0);
}

TEST_CASE("attention plan: a packed step's launches fit their device, and its workspace stays small") {
  for (const char* name : {"gfx90a", "gfx942", "gfx950", "gfx1030", "gfx1151", "gfx1201", "sm_86"}) {
    const Device device = describe_device(name, 40);
    for (const DType cache : {DType::bf16, DType::e4m3fn, DType::e4m3fnuz}) {
      for (const int64_t head_size : {8, 64, 128, 192, 256, 512}) {
        const AttentionParams params = packed_step(cache, 1 << 16, head_size);
        INFO(device.target, ", head size ", head_size);
        CHECK(plan_attention(params, device).workspace_bytes < params.out.numel());
        for (const Launch& launch : explain_attention(params, device).launches) {
          REQUIRE((launch.threads % wave_size(device.family) == 0 &&
                   launch.lds_bytes <= lds_limit(device.family)));
        }
      }
    }
  }
}

TEST_CASE("attention plan: backward's workspace is linear in the queries") {
  const AttentionParams params = params_for(DType::bf16, 1, 4, 4, 32768, 32768, 128);
  CHECK(plan_attention_backward(backward_of(params), mi300()).workspace_bytes == 16 * 4 * 32768);
}

TEST_CASE("attention plan: no queries, no launch") {
  CHECK(explain_attention(params_for(DType::f16, 0, 2, 2, 5, 5, 64), mi300()).launches.empty());
  CHECK(explain_attention(params_for(DType::f16, 2, 2, 2, 0, 5, 64), mi300()).launches.empty());
}

TEST_CASE("attention plan: bad parameters are named") {
  const auto plan = [](const AttentionParams& params) { return plan_attention(params, mi300()); };
  CHECK_THROWS_WITH_AS(plan(params_for(DType::f16, 1, 6, 4, 8, 8, 64)),
                       doctest::Contains("that divides q's 6"), InvalidArgument);
  CHECK_THROWS_WITH_AS(plan(params_for(DType::f16, 1, 1, 1, 8, 8, 513)), doctest::Contains("at most 512"),
                       InvalidArgument);
  CHECK_THROWS_WITH_AS(plan(params_for(DType::f16, 1, 1, 1, 8, int64_t{1} << 31, 8)),
                       doctest::Contains("the key length"), InvalidArgument);
  AttentionParams params = params_for(DType::f16, 1, 1, 1, 8, 8, 64);
  params.v.dtype = DType::bf16;
  CHECK_THROWS_WITH_AS(plan(params), "v must have q's type, f16, but is bf16", InvalidArgument);
}

// Keeps what attention's forward kernel is given.
struct ForwardQueue : DryQueue {
  void launch(const Launch& /*launch*/, const void* given) override {
    args = *static_cast<const kernels::ForwardArgs*>(given);
  }

  AttentionPlan run(AttentionParams params, const Device& planned) {
    for (void** data : {&params.q.data, &params.k.data, &params.v.data, &params.out.data, &params.lse.data}) {
      *data = new_address();
    }
    const AttentionPlan plan = plan_attention(params, planned);
    launch_attention(params, plan, new_address(), *this);
    return plan;
  }

  kernels::ForwardArgs args{};
};

TEST_CASE_FIXTURE(ForwardQueue,
                  "attention plan: one for other compute units still has a workgroup for each tile") {
  AttentionParams params = params_for(DType::f32, 1, 7, 7, 200, 200, 8);
  params.window_right = 0;
  params.key_splits = 1;
  for (gpu.compute_units = 1; gpu.compute_units <= 4; ++gpu.compute_units) {
    for (int units = 1; units <= 4; ++units) {
      const AttentionPlan plan = run(params, describe_device("gfx942", units));
      CHECK(plan.forward.workgroups == args.order.workgroups());
    }
  }
}

TEST_CASE_FIXTURE(ForwardQueue, "attention plan: the scale is 1 / sqrt(D) unless it is given") {
  AttentionParams params = params_for(DType::f16, 1, 1, 1, 8, 8, 64);
  run(params, gpu);
  CHECK(args.inputs.scale == 0.125F);
  params.scale = 0;
  run(params, gpu);
  CHECK(args.inputs.scale == 0);
}

TEST_CASE("tile scheduler: each tile of each head comes once") {
  for (const int heads : {11, 24, 63}) {
    for (const int64_t section_workgroups : {1, 20, 1000}) {
      const auto order = kernels::TileScheduler::of(heads, 7, section_workgroups, 8);
      std::multiset<int> places;
      for (unsigned workgroup = 0; workgroup < order.workgroups(); ++workgroup) {
        const auto place = order.place_of(workgroup);
        if (place.head < order.heads) places.insert(place.head * 7 + place.tile);
      }
      CHECK(places.size() == heads * 7);
      CHECK(std::set<int>(places.begin(), places.end()).size() == heads * 7);
      CHECK(*places.rbegin() == heads * 7 - 1);
    }
  }
}

TEST_CASE("tile scheduler: forward takes the last tile first, unless that waits for all others") {
  const auto tiles_of = [](bool last_waits) {
    const auto order = kernels::ForwardScheduler::of(kernels::TileScheduler::of(2, 2, 1, 1), last_waits);
    std::vector<int> places;
    for (unsigned workgroup = 0; workgroup < order.workgroups(); ++workgroup)
      places.push_back(10 * order.place_of(workgroup).head + order.place_of(workgroup).tile);
    return places;
  };
  CHECK(tiles_of(false) == std::vector<int>{1, 0, 11, 10});
  CHECK(tiles_of(true) == std::vector<int>{1, 0, 11, 10, 2, 12});
}

TEST_CASE(
    "tile scheduler: a last tile waits if it has few rows, the others are alike, and its keys are cheap to "
    "reread") {
  struct OrderQueue : DryQueue {
    void launch(const Launch& /*launch*/, const void* args) override {
      waiting = static_cast<const kernels::ForwardArgs*>(args)->order.deferred_workgroups;
    }
    unsigned waiting = 0;
  };
  const auto waits = [](int64_t heads, int64_t rows, int64_t window_right) {
    AttentionParams params = params_for(DType::f16, 1, heads, heads, rows, 1024, 64);
    params.window_right = window_right;
    params.key_splits = 1;
    for (void** data : {&params.q.data, &params.k.data, &params.v.data, &params.out.data, &params.lse.data})
      *data = new_address();
    OrderQueue queue;
    launch_attention(params, plan_attention(params, queue.device()), nullptr, queue);
    return queue.waiting == heads;
  };
  CHECK(waits(24, 1025, -1));
  CHECK_FALSE(waits(24, 1024, -1));
  CHECK_FALSE(waits(24, 1023, -1));
  CHECK_FALSE(waits(24, 1, -1));
  CHECK_FALSE(waits(24, 1025, 0));
  CHECK_FALSE(waits(96, 1025, -1));
}

TEST_CASE("tile scheduler: a head keeps to one XCD, unless there are too few to share out") {
  const auto xcds_of_first_head = [](int heads, int64_t section_workgroups) {
    const auto order = kernels::TileScheduler::of(heads, 16, section_workgroups, 8);
    std::set<unsigned> xcds;
    for (unsigned workgroup = 0; workgroup < order.workgroups(); ++workgroup) {
      if (order.place_of(workgroup).head == 0) xcds.insert(workgroup % 8);
    }
    return xcds.size();
  };
  CHECK(xcds_of_first_head(24, 1) == 1);
  CHECK(xcds_of_first_head(63, 100) == 1);
  CHECK(xcds_of_first_head(3, 1) == 8);
}

TEST_CASE("divisor: exact up to 2^31 - 1") {
  for (const int value : {1, 2, 3, 7, 48, 641, 65537, INT32_MAX}) {
    for (const int number : {0, 1, value - 1, value, INT32_MAX / value * value - 1, INT32_MAX}) {
      CHECK(kernels::Divisor::of(value).quotient(number) == number / value);
    }
  }
}

}  // namespace
}  // namespace hipattn::test
