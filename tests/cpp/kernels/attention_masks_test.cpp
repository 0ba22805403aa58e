// The score-mod kernels, the mask's map and the order of the tiles, against the double reference.
#include <functional>

#include "hip/attention/backward_tiles.h"
#include "kernels/attention_run.h"

namespace hipattn::test {
namespace {

using BiasAt = std::function<double(int head, int query, int key)>;

void set_bias(AttentionCase& shape, const BiasAt& bias_at) {
  for (int head = 0; head < shape.heads; ++head) {
    for (int query = 0; query < shape.queries; ++query) {
      for (int key = 0; key < shape.keys; ++key) shape.bias.push_back(bias_at(head, query, key));
    }
  }
}

double hidden_if(bool is_hidden) { return is_hidden ? -HUGE_VAL : 0; }

// Both passes, and then again with Hopper's kernels if the device has them.
AttentionPlan check_score_mods(AttentionRun& run) {
  const AttentionPlan plan = run.check_forward();
  const AttentionBackwardPlan backward = run.check_backward(false);
  if (plan.path == KernelPath::matrix) {
    CHECK(plan.forward.kernel.variant == kernels::kScoreModForward);
    CHECK(backward.queries.kernel.variant == kernels::kQuerySide + kernels::kWithScoreMods);
    CHECK(backward.keys.kernel.variant == kernels::kKeySide + kernels::kWithScoreMods);
  }
  if (run.turn_to_hopper()) {
    run.check_forward();
    CHECK(run.check_backward(false).keys.kernel.is_specialized);
  }
  return plan;
}

// The smallest that every family's score-mod tiles take, with a whole tile and a ragged one.
AttentionCase narrow_case() { return shaped(DType::f16, 1, 1, 1, 168, 176, 64, 64); }
AttentionCase wide_case() { return shaped(DType::bf16, 1, 1, 1, 96, 112, 128, 128); }

TEST_CASE("attention masks: hidden, visible and mixed blocks, with NaN at hidden keys") {
  AttentionCase shape = shaped(DType::bf16, 1, 1, 1, 96, 336, 128, 128);
  DType dtype = DType::boolean;
  SUBCASE("as bools") {}
  SUBCASE("in q's type, which is mapped only in a longer call") { dtype = shape.dtype, shape.keys = 1000; }
  // The large scale makes the second run of tiles raise the softmax.
  shape.scale = 0.5;
  set_bias(shape, [](int, int query, int key) {
    return hidden_if(key / 64 == 1 || key == 300 || key >= 336 || (key > 256 && key % 7 == query % 7));
  });
  AttentionRun run(shape);
  run.spoil_key(70);
  run.spoil_key(300);
  run.give_bias_as(dtype);
  CHECK(check_score_mods(run).mask_map.workgroups > 0);
}

TEST_CASE("attention masks: a bias that is prefetched, or gathered") {
  AttentionCase shape = narrow_case();
  DType dtype = shape.dtype;
  SUBCASE("in aligned rows") {}
  SUBCASE("with dropout") { shape.dropout = 0.25; }
  SUBCASE("in unaligned rows") { shape = wide_case(), shape.keys = 109, dtype = shape.dtype; }
  SUBCASE("in float32") { shape = wide_case(), dtype = DType::f32; }
  set_bias(shape, [](int, int query, int key) { return (query * 5 + key * 3) % 17 / 8.0; });
  AttentionRun run(shape);
  run.give_bias_as(dtype);
  check_score_mods(run);
}

TEST_CASE("attention masks: each rule's own loop, and all rules at once") {
  AttentionCase shape = wide_case();
  shape.window_right = 0;
  SUBCASE("softcap") { shape.softcap = 1.5; }
  SUBCASE("ALiBi") { shape.slopes = {0.0625}; }
  SUBCASE("dropout") { shape.dropout = 0.25; }
  SUBCASE("all") {
    shape = narrow_case();
    shape.softcap = 1.5;
    shape.slopes = {0.0625};
    shape.dropout = 0.25;
  }
  AttentionRun run(shape);
  check_score_mods(run);
}

TEST_CASE("attention masks: blocks that differ by head, and cut through tiles") {
  AttentionCase shape = shaped(DType::bf16, 1, 2, 1, 96, 112, 128, 128);
  set_bias(shape,
           [](int head, int query, int key) { return hidden_if((head + query / 40 + key / 24) % 3 == 0); });
  AttentionRun run(shape);
  run.give_bias_as_blocks(40, 24);
  CHECK(check_score_mods(run).unpacks_heads);
}

TEST_CASE("attention masks: tiles that start from the heaviest") {
  AttentionCase shape = shaped(DType::f16, 1, 1, 1, 256, 1088, 64, 64);
  set_bias(shape,
           [](int, int query, int key) { return hidden_if(key / 64 != 16 && (query >= 128 || key >= 64)); });
  AttentionRun run(shape);
  run.give_bias_as_blocks(64, 64);
  CHECK(run.check_forward().tile_order.workgroups > 0);
}

}  // namespace
}  // namespace hipattn::test
