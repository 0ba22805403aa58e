// Attention over paged caches. paged_attention_kernels.hip lists the kernels that only these shapes reach.
#include "kernels/paged_run.h"

namespace hipattn::test {
namespace {

using kernels::decode_variant;

constexpr DType kBf16 = DType::bf16, kF16 = DType::f16, kFn = DType::e4m3fn, kFnuz = DType::e4m3fnuz;

bool has_matrix_units() { return has_matrix_product(test_queue().device().family, kBf16); }

AttentionCase heads_of(DType dtype, int heads, int key_heads, int head_size, int value_size) {
  return shaped(dtype, 1, heads, key_heads, 0, 0, head_size, value_size);
}

void check_kernel(const Launch& launch, int size, int variant) {
  CHECK(launch.workgroups > 0);
  CHECK(launch.kernel.path == KernelPath::matrix);
  CHECK(launch.kernel.size == size);
  CHECK(launch.kernel.variant == variant);
}

void check_listed_merge(const AttentionPlan& plan) {
  CHECK(plan.work_list.workgroups == 1);
  CHECK(plan.merge.workgroups > 0);
  CHECK(plan.merge.kernel.variant == 1);
}

// Each type of cache, at a head size with each type of query.
template <class Visit>
void for_each_decode_kernel(const Visit& visit) {
  if (!has_matrix_units()) return;
  for (const auto& [dtype, size] : {std::pair(kBf16, 128), {kF16, 256}}) {
    for (const DType cache : {dtype, kFn, kFnuz}) {
      INFO("head size ", size, ", variant ", decode_variant(cache));
      visit(dtype, cache, size);
    }
  }
}

TEST_CASE("paged attention: decode splits a long sequence among short ones") {
  for_each_decode_kernel([](DType dtype, DType cache, int size) {
    const AttentionPlan plan =
        PagedRun({heads_of(dtype, 4, 1, size, size), cache, {{1, 37}, {1, 780}, {1, 0}, {1, 1}}}).check();
    check_kernel(plan.forward, size, decode_variant(cache));
    check_listed_merge(plan);
  });
}

TEST_CASE("paged attention: decode through several rounds of keys, with narrow heads and every option") {
  for_each_decode_kernel([](DType dtype, DType cache, int size) {
    PagedCase paged{heads_of(dtype, 4, 2, size - 16, size - 48), cache, {{3, 350}}, 1};
    paged.is_packed = false;
    paged.shape.window_left = 300;
    paged.shape.softcap = 2.5;
    paged.shape.slopes = {0x1p-8, 0x1p-7, 0x1p-6, 0x1p-5};
    paged.shape.sinks = {-1, 3, 0, 5};
    const AttentionPlan plan = PagedRun(paged).check(1);
    check_kernel(plan.forward, size, decode_variant(cache));
    CHECK(plan.work_list.workgroups == 0);
  });
}

TEST_CASE("paged attention: decode gathers from a cache whose rows are unaligned") {
  for_each_decode_kernel([](DType dtype, DType cache, int size) {
    PagedCase paged{heads_of(dtype, 2, 1, size - 3, size - 9), cache, {{2, 70}}, 7, 2};
    check_kernel(PagedRun(paged).check().forward, size, decode_variant(cache));
  });
}

TEST_CASE("paged attention: decode keeps float16's subnormals") {
  if (!has_matrix_units()) return;
  PagedRun run({heads_of(kF16, 2, 1, 256, 256), kF16, {{1, 40}}});
  for (double& value : run.k) value = round_to(kF16, value * 0x1p-16);
  for (double& value : run.q) value = round_to(kF16, value * 0x1p13);
  // Many are subnormal, but the largest results, which set the tolerance, are not.
  for (double& value : run.v) value = round_to(kF16, value * 0x1p-11);
  check_kernel(run.check().forward, 256, kernels::kDecodeForward);
}

// A sequence's one key has the weight 1, so its output is its value.
void check_every_code(DType dtype, DType cache, int size, int queries, int variant) {
  const int key_heads = 256 / size;
  PagedRun run({heads_of(dtype, key_heads * queries, key_heads, size, size), cache, {{1, 1}}, 1});
  for (int code = 0; code < 256; ++code) run.v[code] = decode(cache, code);
  std::fill(run.k.begin(), run.k.end(), 0);
  std::fill(run.v_descale.begin(), run.v_descale.end(), 1);
  run.is_exact = true;
  check_kernel(run.check().forward, size, variant);
}

TEST_CASE("paged attention: every fp8 code has its value") {
  if (!has_matrix_units()) return;
  for (const DType cache : {kFn, kFnuz}) {
    check_every_code(kBf16, cache, 128, 1, decode_variant(cache));
    check_every_code(kF16, cache, 256, 1, decode_variant(cache));
    check_every_code(kBf16, cache, 128, 17, kernels::kFp8PagedForward);
    check_every_code(kBf16, cache, 256, 17, kernels::kFp8PagedForward);
  }
}

TEST_CASE("paged attention: prefill and decode in one call, each with its own tiles") {
  for (const DType cache : {kBf16, kFn, kFnuz}) {
    PagedCase paged{heads_of(kBf16, 2, 1, 128, 128), cache, {{1, 20}, {70, 210}, {0, 9}, {8, 50}}, 5};
    paged.spare_queries = 3;
    const AttentionPlan plan = PagedRun(paged).check();
    CHECK(plan.work_list.workgroups == 1);
    if (!has_matrix_units()) continue;
    check_kernel(plan.forward, 128, is_fp8(cache) ? kernels::kFp8PagedForward : kernels::kPagedForward);
    check_kernel(plan.decode, 128, decode_variant(cache));
  }
}

TEST_CASE("paged attention: tall tiles with unaligned rows, options and splits") {
  for (const auto& [cache, keys] : {std::pair(kBf16, 560), {kFn, 140}}) {
    PagedCase paged{heads_of(kBf16, 2, 1, 99, 77), cache, {{10, keys}, {1, 75}}, 48, 2};
    paged.shape.window_left = keys - 40;
    paged.shape.softcap = 2.5;
    paged.shape.slopes = {0x1p-6, 0x1p-5};
    paged.shape.sinks = {-1, 3};
    const AttentionPlan plan = PagedRun(paged).check(2);
    if (keys > 512) check_listed_merge(plan);
    if (has_matrix_units())
      check_kernel(plan.forward, 128, is_fp8(cache) ? kernels::kFp8PagedForward : kernels::kPagedForward);
  }
}

TEST_CASE("paged attention: prefill with wide heads") {
  if (!has_matrix_units()) return;
  for (const DType cache : {kBf16, kFn}) {
    check_kernel(PagedRun({heads_of(kBf16, 2, 1, 256, 208), cache, {{12, 140}}}).check().forward, 256,
                 is_fp8(cache) ? kernels::kFp8PagedForward : kernels::kPagedForward);
  }
}

TEST_CASE("paged attention: the general kernel reads an fp8 cache") {
  const AttentionPlan scalar =
      PagedRun({heads_of(kBf16, 2, 1, 112, 96), kFnuz, {{3, 40}, {1, 5}}}).check(0, KernelPath::scalar);
  CHECK(name_of(scalar.forward.kernel) == "AttentionForward<bf16, scalar, 128, 0>");
  if (!has_matrix_units()) return;
  check_kernel(PagedRun({heads_of(kBf16, 2, 1, 264, 259), kFnuz, {{1, 35}}, 3}).check().forward,
               kernels::kAnyHeadSize, kernels::kGeneralForward);
}

TEST_CASE("paged attention: a bad page, length or descale gives only its own sequence NaN") {
  for (const int queries : {1, 9}) {
    PagedRun run({heads_of(kBf16, 2, 1, 128, 128), kFn, std::vector<PagedSequence>(6, {queries, 20})});
    run.table[1] = 1 << 30;
    run.lengths[1] = 33;
    run.lengths[3] = -1;
    run.k_descale[4] = 0;
    run.v_descale[5] = INFINITY;
    for (const int sequence : {0, 1, 3, 4, 5}) run.expect_nan(sequence);
    run.check();
  }
}

}  // namespace
}  // namespace hipattn::test
