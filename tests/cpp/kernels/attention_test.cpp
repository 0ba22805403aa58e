// Attention against the double reference. attention_*_kernels.hip list the kernels that these shapes reach.
#include "kernels/attention_run.h"

namespace hipattn::test {
namespace {

TEST_CASE("attention: tall causal tiles with packed heads, through the inner loop") {
  AttentionCase shape = shaped(DType::bf16, 1, 2, 1, 125, 270, 128, 128);
  shape.window_right = 0;
  AttentionRun run(shape);
  const AttentionPlan plan = run.check_forward();
  CHECK(plan.forward.kernel.variant == (plan.path == KernelPath::matrix ? 1 : 0));
  run.check_backward();
  if (!run.turn_to_hopper()) return;
  CHECK(name_of(run.check_forward().forward.kernel) == "HopperAttentionForward<bf16, matrix, 128, 2>");
  run.check_backward();
}

TEST_CASE("attention: CDNA's pipeline in each shape of workgroup, with ragged keys and any layout") {
  if (!is_cdna(test_queue().device().family)) return;
  const auto check = [](AttentionCase shape, double scale, bool also_transposed) {
    shape.scale = scale;
    AttentionRun run(shape);
    CHECK(run.check_forward().forward.kernel.variant == 1);
    if (!also_transposed) return;
    run.lay_along_positions();
    run.check_forward();
  };
  AttentionCase windowed = shaped(DType::bf16, 1, 2, 1, 90, 150, 128, 120);
  windowed.window_left = 70;
  windowed.window_right = 0;
  check(windowed, 0.1, false);
  // These scales raise the softmax often.
  check(shaped(DType::f16, 1, 1, 1, 100, 141, 56, 64), 1, true);
  check(shaped(DType::bf16, 1, 1, 1, 81, 130, 32, 24), 1, false);
  check(shaped(DType::bf16, 1, 1, 1, 81, 130, 256, 200), 0.5, false);
}

TEST_CASE("attention: tall tiles with unaligned rows and a short last tile of keys") {
  for (const AttentionCase& shape :
       {shaped(DType::f16, 1, 3, 3, 100, 197, 59, 37), shaped(DType::bf16, 1, 1, 1, 120, 40, 256, 200)}) {
    const AttentionPlan plan = AttentionRun(shape).check_forward();
    CHECK(plan.forward.kernel.variant == (plan.path == KernelPath::matrix ? 1 : 0));
  }
}

TEST_CASE("attention: the plain and the alternative tiles, through the inner loop and from aligned columns") {
  if (!has_matrix_product(test_queue().device().family, DType::f16)) return;
  for (const auto& [candidate, variant] : {std::pair("default", 1), {"alternative", 2}}) {
    AttentionRun run(shaped(DType::f16, 1, 1, 1, 100, 200, 56, 64));
    run.tune({{"forward-64-f16", candidate}});
    CHECK(run.check_forward().forward.kernel.variant == variant);
    run.lay_along_positions();
    run.check_forward();
  }
}

TEST_CASE("attention: the narrowest heads rescale lazily under a bias") {
  if (!has_matrix_product(test_queue().device().family, DType::bf16)) return;
  AttentionCase shape = shaped(DType::bf16, 1, 1, 1, 9, 150, 27, 32);
  for (int query = 0; query < 9; ++query) {
    for (int key = 0; key < 150; ++key) shape.bias.push_back(query * (key - 150) / 64.0);
  }
  CHECK(name_of(AttentionRun(shape).check_forward().forward.kernel) ==
        "AttentionForward<bf16, matrix, 32, 0>");
}

TEST_CASE("attention: a single query with split keys and a padded batch") {
  AttentionCase shape = shaped(DType::bf16, 2, 8, 2, 1, 200, 128, 128);
  shape.key_lengths = {200, 3};
  AttentionRun run(shape);
  CHECK(run.check_forward(3).merge.workgroups > 0);
  if (!run.turn_to_hopper()) return;
  CHECK(name_of(run.check_forward(3).forward.kernel) == "HopperCompactForward<bf16, matrix, 128, 0>");
}

TEST_CASE("attention: odd head sizes, and rows that see no key") {
  AttentionCase shape = shaped(DType::f16, 1, 1, 1, 41, 35, 59, 37);
  shape.window_right = 0;
  AttentionRun run(shape);
  run.check_forward();
  run.check_backward();
  if (!run.turn_to_hopper()) return;
  CHECK(name_of(run.check_forward().forward.kernel) == "HopperCompactForward<f16, matrix, 64, 0>");

  AttentionRun tall(shaped(DType::f16, 1, 3, 3, 250, 230, 59, 37));
  tall.turn_to_hopper();
  CHECK(name_of(tall.check_forward().forward.kernel) == "HopperAttentionForward<f16, matrix, 64, 4>");
  tall.check_backward();
}

TEST_CASE("attention: Hopper's narrowest and widest heads, whose stages differ from the others'") {
  if (!test_queue().device().is_specialized) return;
  // The last tile of queries leaves groups idle. Transposed, the keys come by the copy engine, and then in
  // words.
  for (const int keys : {456, 457}) {
    AttentionRun narrow(shaped(DType::f16, 1, 2, 2, 520, keys, 24, 24));
    narrow.turn_to_hopper();
    CHECK(name_of(narrow.check_forward().forward.kernel) == "HopperAttentionForward<f16, matrix, 32, 4>");
    narrow.lay_along_positions();
    CHECK(name_of(narrow.check_forward().forward.kernel) == "HopperAttentionForward<f16, matrix, 32, 5>");
  }

  AttentionRun wide(shaped(DType::bf16, 1, 2, 2, 250, 200, 256, 256));
  wide.turn_to_hopper();
  CHECK(name_of(wide.check_forward().forward.kernel) == "HopperAttentionForward<bf16, matrix, 256, 2>");
}

// The odd head size has unaligned rows. The others take inner tiles and edges.
TEST_CASE("attention: backward's pipeline") {
  AttentionCase shape;
  SUBCASE("at 64") {
    shape = shaped(DType::f16, 1, 1, 1, 161, 175, 59, 64);
    shape.window_right = 0;
  }
  SUBCASE("at 96") { shape = shaped(DType::bf16, 1, 2, 1, 81, 125, 72, 96); }
  SUBCASE("at 128") { shape = shaped(DType::bf16, 1, 2, 1, 81, 125, 128, 120); }
  SUBCASE("at 256") { shape = shaped(DType::bf16, 1, 1, 1, 66, 70, 256, 200); }
  SUBCASE("at 256 with options") {
    shape = shaped(DType::bf16, 1, 1, 1, 20, 40, 256, 200);
    shape.softcap = 1.5;
    shape.slopes = {0.0625};
    shape.dropout = 0.25;
  }
  AttentionRun run(shape);
  run.check_forward();
  const AttentionBackwardPlan plan = run.check_backward();
  if (plan.path != KernelPath::matrix) return;
  for (const Launch& side : {plan.queries, plan.keys})
    CHECK(std::string(side.kernel.body) == "AttentionBackwardPipeline");
}

TEST_CASE("attention: every option at once") {
  for (const DType dtype : {DType::f16, DType::f32}) {
    AttentionCase shape = shaped(dtype, 2, 2, 1, 9, 70, 40, 40);
    shape.window_left = 50;
    shape.window_right = 2;
    shape.softcap = 1.5;
    shape.bias = random_values(DType::f32, int64_t{2} * 9 * 70, 6);
    shape.slopes = {0.0625, 0.25};
    shape.sinks = {-1, 3};
    AttentionRun run(shape);
    run.check_forward();
    run.check_backward();
  }
}

TEST_CASE("attention: both passes drop the same weights") {
  AttentionCase shape = shaped(DType::bf16, 2, 2, 1, 35, 70, 128, 128);
  shape.dropout = 0.25;
  shape.dropout_key = 20240611;
  shape.dropout_stream = 5;
  AttentionRun run(shape);
  run.check_forward();
  run.check_backward();
}

TEST_CASE("attention: backward from out and lse, with rows that see no key") {
  AttentionCase shape = shaped(DType::bf16, 1, 2, 1, 45, 37, 128, 128);
  shape.window_right = 0;
  AttentionRun run(shape);
  run.start_backward_from_lse();
  run.check_forward();
  run.check_backward();
}

// A Buffer writes NaN with every bit of its fraction set, which rounding up would carry into a zero.
TEST_CASE("attention: a float32 NaN reaches the bfloat16 gradients") {
  AttentionCase shape = shaped(DType::bf16, 1, 1, 1, 5, 7, 128, 128);
  AttentionValues values = random_attention_values(shape);
  SUBCASE("from a sink") { shape.sinks = {NAN}; }
  SUBCASE("from a mask") {
    shape.bias = Values(size_t{5} * 7);
    shape.bias[9] = NAN;
  }
  SUBCASE("from the gradient of lse") { values.grad_lse[2] = -NAN; }
  AttentionRun run(shape, values);
  run.check_forward();
  run.check_backward(false);
}

TEST_CASE("attention: NaN at a key that the window or a mask hides has no effect") {
  AttentionCase shape = shaped(DType::bf16, 1, 1, 1, 5, 45, 128, 128);
  shape.window_left = 37;
  SUBCASE("the window") {}
  SUBCASE("a mask") {
    SUBCASE("in the tiled backward") {}
    SUBCASE("in backward's pipeline") {
      shape.head_size = shape.value_size = 256;
      if (!has_matrix_product(test_queue().device().family, shape.dtype)) return;
    }
    shape.bias = Values(size_t{5} * 45);
    for (int query = 0; query < 5; ++query) shape.bias[query * 45 + 20] = -INFINITY;
  }
  AttentionRun run(shape);
  run.spoil_key(2);
  if (!shape.bias.empty()) run.spoil_key(20);
  run.check_forward();
  run.check_backward(false);
}

TEST_CASE("attention: packed offsets past the end give NaN") {
  AttentionRun run(shaped(DType::f16, 1, 2, 1, 3, 5, 40, 40));
  run.pack_with_bad_offsets();
  run.check_forward();
  run.check_backward();
}

TEST_CASE("attention: the plain variant takes the widest heads, through inner tiles and edges") {
  if (!has_matrix_product(test_queue().device().family, DType::bf16)) return;
  AttentionCase shape = shaped(DType::bf16, 1, 1, 1, 60, 135, 512, 496);
  shape.scale = 0.0625;
  shape.window_right = 0;
  CHECK(name_of(AttentionRun(shape).check_forward().forward.kernel) ==
        "AttentionForward<bf16, matrix, 512, 1>");
}

TEST_CASE("attention: heads that pass through in slices") {
  AttentionCase shape = shaped(DType::bf16, 1, 1, 1, 35, 40, 264, 272);
  shape.scale = 0.0625;
  AttentionRun run(shape);
  run.check_forward();
  run.check_backward();
}

}  // namespace
}  // namespace hipattn::test
