// Sparse attention, its fp8 records and dense decode. sparse_kernels.hip lists the kernels that these reach.
#include "hip/sparse/records.h"
#include "hip/sparse/tiles.h"
#include "kernels/sparse_run.h"

namespace hipattn::test {
namespace {

constexpr DType kBf16 = DType::bf16;
constexpr int64_t kOneChunk = 1 << 30, kOneToken = 1;

void check_variant(const SparseAttentionPlan& plan, int variant) {
  if (plan.path == KernelPath::matrix) CHECK(plan.forward.kernel.variant == variant);
}

TEST_CASE("sparse attention: tall tiles, with a key that raises the softmax late") {
  SparseCase shape{kBf16, 1, 40, 1, 576, 512, 30, 100};
  SUBCASE("the values are the keys' first columns") {}
  SUBCASE("the values stand apart, in unaligned rows") {
    shape = {kBf16, 1, 33, 1, 203, 141, 30, 40, true, 2};
  }
  SparseRun run(shape);
  std::replace(run.indices.begin(), run.indices.end(), 7, 8);
  run.indices[shape.topk - 3] = 7;
  std::copy_n(run.q.begin(), shape.head_size, run.k.begin() + 7 * int64_t{shape.head_size});
  run.upload();
  check_variant(run.check_forward(), kernels::kTallTiles);
}

TEST_CASE("sparse attention: a list longer than a workgroup's threads is split, and merged") {
  SparseRun run({DType::f16, 1, 3, 1, 64, 48, 50, 300});
  run.device.compute_units = 2;
  run.upload();
  CHECK(run.check_forward().merge.workgroups > 0);
}

TEST_CASE(
    "sparse attention: a list longer than a workgroup's threads, whole, and lists that are empty or spoilt") {
  SparseRun run({DType::f16, 8, 1, 1, 64, 48, 50, 200});
  std::fill(run.indices.begin() + 210, run.indices.end(), -1);
  run.indices[405] = 50;
  run.upload();
  CHECK(run.check_forward().merge.workgroups == 0);
}

TEST_CASE("sparse attention: backward") {
  SparseCase shape{kBf16, 2, 5, 1, 576, 512, 12, 40};
  int64_t chunk_bytes = kOneChunk;
  bool joins_gradients = false;
  SUBCASE("in one chunk") {}
  SUBCASE("with dV added to dK") { joins_gradients = true; }
  SUBCASE("with whole steps of heads, and dV added to dK") {
    shape = {kBf16, 1, 64, 1, 264, 136, 12, 20};
    joins_gradients = true;
  }
  SUBCASE("a token at a time, with values apart and two key heads") {
    shape = {DType::f16, 3, 4, 2, 72, 40, 9, 20, true};
    chunk_bytes = kOneToken;
  }
  SUBCASE("in float32, with unaligned rows") { shape = {DType::f32, 2, 3, 1, 21, 30, 9, 20, true, 2}; }
  SparseRun run(shape);
  run.upload();
  run.check_forward();
  CHECK(run.check_backward(chunk_bytes, joins_gradients).chunk_tokens ==
        (chunk_bytes == kOneToken ? 1 : shape.tokens));
}

TEST_CASE("sparse attention: dense decode deals its work by the lengths") {
  constexpr int kPage = 5, kPagesOfSequence = 60, kKeys = kPage * kPagesOfSequence;
  const Values lengths{9, 290, 0, kKeys + 1};
  SparseRun run({DType::f16, 8, 2, 1, 64, 48, kKeys, kKeys});
  Values table;
  for (int index = 0; index < 4 * kPagesOfSequence; ++index)
    table.push_back((index * 7 + index / kPagesOfSequence) % (kPagesOfSequence - 1));
  for (int index = 0; index < 8 * kKeys; ++index) {
    const int token = index / kKeys, position = index % kKeys;
    const double slot = table[token / 2 * kPagesOfSequence + position / kPage] * kPage + position % kPage;
    run.indices[index] = token >= 6 ? kKeys : position < lengths[token / 2] - 1 + token % 2 ? slot : -1;
  }
  run.upload();
  SparseAttentionParams& params = run.params;
  params.q = dense_view<4>(params.q.data, DType::f16, {4, 2, 2, 64});
  params.k = dense_view<4>(params.k.data, DType::f16, {kPagesOfSequence, kPage, 1, 64});
  params.out = dense_view<4>(params.out.data, DType::f16, {4, 2, 2, 48});
  params.lse = dense_view<3>(params.lse.data, DType::f32, {4, 2, 2});
  params.indices.reset();
  params.out_residual = params.softmax_state = std::nullopt;
  params.block_table = run.filled<2>(DType::i32, {4, kPagesOfSequence}, table);
  params.lengths = run.filled<2>(DType::i32, {4, 1}, lengths);
  params.is_paged = params.causal = true;
  run.device.compute_units = 3;
  CHECK(run.check_forward().shares > 0);
}

// Appends `keys` to a new cache, and leaves in them what the records then hold.
TensorView<4> quantised(SparseRun& run, double* keys, int count, kernels::RecordLayout layout, DType format,
                        int page_size, int spare_bytes) {
  const int64_t size = layout.head_size;
  TensorView<4> cache =
      run.unwritten<4>(format, {count / page_size, page_size, 1, layout.bytes + spare_bytes});
  cache.size[3] = layout.bytes;
  Values slots(count);
  std::iota(slots.begin(), slots.end(), 0);
  const RecordAppendParams params{run.filled<2>(kBf16, {count, size}, Values(keys, keys + count * size)),
                                  cache, run.filled<1>(DType::i64, {count}, slots)};
  launch_record_append(params, plan_record_append(params, run.device), nullptr, test_queue());
  const int group = 1 << layout.log2_codes_in_scale;
  for (int64_t first = 0; first < count * size;
       first += first % size == layout.codes ? size - layout.codes : group) {
    if (first % size == layout.codes) continue;
    const double largest = largest_magnitude(Values(keys + first, keys + first + group));
    const double scale = std::exp2(std::ceil(std::log2(largest / (format == DType::e4m3fn ? 448 : 224))));
    for (int64_t index = first; index < first + group; ++index)
      keys[index] = scale * round_to(format, keys[index] / scale);
  }
  return cache;
}

TEST_CASE("sparse attention: fp8 records that the append wrote, in two caches of either format") {
  constexpr int kInCache = 6, kListed = 20;
  kernels::RecordLayout layout = kernels::kV32Record;
  int heads = 3, spare_bytes = 0;
  SUBCASE("V3.2's") {}
  SUBCASE("V4's, in tall tiles") { layout = kernels::kV4Record, heads = 33; }
  SUBCASE("V4's, with gaps between the second cache's rows") { layout = kernels::kV4Record, spare_bytes = 3; }
  SparseRun run({kBf16, 1, heads, 1, layout.head_size, 512, 2 * kInCache + 1, 2 * kListed});
  for (size_t index = 0; index < size_t{2} * kInCache * layout.head_size; ++index)
    run.k[index] *= std::exp2(-static_cast<double>(index / 64 % 5));
  Values lists[2];
  for (int place = 0; place < 2 * kListed; ++place) {
    const int cache = place / kListed, slot = place % 7 - 1;
    lists[cache].push_back(slot);
    run.indices[place] = slot < 0 || place >= 2 * kListed - 4 ? -1 : cache * kInCache + slot;
  }
  run.upload();
  SparseAttentionParams& params = run.params;
  params.is_paged = true;
  params.k = quantised(run, run.k.data(), kInCache, layout, DType::e4m3fn, 2, 0);
  params.extra_k = quantised(run, &run.k[int64_t{kInCache} * layout.head_size], kInCache, layout,
                             DType::e4m3fnuz, 6, spare_bytes);
  params.indices = run.filled<3>(DType::i32, {1, 1, kListed}, lists[0]);
  params.extra_indices = run.filled<3>(DType::i32, {1, 1, kListed}, lists[1]);
  params.extra_lengths = run.filled<2>(DType::i32, {1, 1}, {kListed - 4});
  check_variant(run.check_forward(), heads > 32 ? kernels::kTallRecordTiles : kernels::kShortRecordTiles);
}

}  // namespace
}  // namespace hipattn::test
