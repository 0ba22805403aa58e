#include "kernels/indexer_problem.h"

namespace hipattn::test {
namespace {

constexpr DType kBf16 = DType::bf16;

void check_scores(const IndexerProblem& problem, const Values& scores, double share_of_largest = 1e-5) {
  const Values expected = problem.expected_scores();
  CHECK_CLOSE(scores, expected, {share_of_largest * largest_magnitude(expected), 0});
}

// The best path, and rocWMMA where the build has it.
std::vector<KernelPath> fast_paths() {
  if (!test_queue().device().has_rocwmma) return {KernelPath::automatic};
  return {KernelPath::automatic, KernelPath::rocwmma};
}

// One workgroup for each batch, however large the device is.
void use_one_workgroup(IndexerPlan& plan) {
  plan.workgroup_tokens = static_cast<int>(plan.window_tokens);
  plan.key_splits = 1;
}

TEST_CASE("indexer: writes every score at the models' sizes") {
  IndexerProblem problem{kBf16, kBf16, 1, 3, 300, 64, 128};
  problem.options.causal = true;
  problem.options.pos0 = 1025;  // the last token alone sees key 256
  problem.options.ratio = 4;
  problem.options.scale = 0.25;
  for (const KernelPath path : fast_paths()) {
    INFO(std::string(name_of(path)));
    check_scores(problem, problem.run_scores(path, use_one_workgroup));
  }
}

TEST_CASE("indexer: takes odd numbers of heads and columns") {
  for (const IndexerProblem& problem : {IndexerProblem{kBf16, kBf16, 2, 1, 19, 33, 77},
                                        IndexerProblem{DType::f16, DType::f16, 1, 2, 35, 5, 200}}) {
    for (const KernelPath path : fast_paths()) {
      INFO(std::string(name_of(path)), ", head size ", problem.head_size);
      check_scores(problem, problem.run_scores(path));
    }
  }
}

TEST_CASE("indexer: the pipeline streams an odd number of steps past each of two tiles") {
  IndexerProblem problem{kBf16, kBf16, 1, 3, 260, 70, 72};
  problem.k_start = {0, 257, 70};
  problem.k_end = {260, 259, 130};
  const Values scores = problem.run_scores(KernelPath::portable, [](IndexerPlan& plan) {
    const bool has_units = has_matrix_product(test_queue().device().family, kBf16);
    CHECK(std::string(plan.scores.kernel.body) == (has_units ? "PipelinedIndexerScores" : "IndexerScores"));
    use_one_workgroup(plan);
  });
  check_scores(problem, scores);
}

TEST_CASE("indexer: the last groups of tokens are shared, though some parts get none") {
  IndexerProblem problem{kBf16, kBf16, 2, 7, 20, 3, 72};
  problem.options.causal = true;
  const Values scores = problem.run_scores(KernelPath::portable, [](IndexerPlan& plan) {
    plan.workgroup_tokens = 5;
    plan.tail_groups = 2;
  });
  check_scores(problem, scores);
}

TEST_CASE("indexer: fp32 keeps its accuracy, unless it may be rounded") {
  IndexerProblem problem{DType::f32, DType::f32, 1, 2, 21, 7, 72};
  check_scores(problem, problem.run_scores(), 1e-6);
  problem.options.round_to_half = true;
  check_scores(problem, problem.run_scores(), 2e-3);
  if (!test_queue().device().is_specialized) return;

  IndexerProblem many_heads{DType::f32, DType::f32, 1, 9, 700, 40, 72};
  many_heads.options.round_to_half = true;
  const Values scores = many_heads.run_scores(KernelPath::automatic, [](IndexerPlan& plan) {
    CHECK(name_of(plan.scores.kernel) == "HopperIndexerScores<f16, matrix, 128, 1>");
    use_one_workgroup(plan);
  });
  check_scores(many_heads, scores, 2e-3);
}

TEST_CASE("indexer: a NaN reaches the scores that it feeds, and no others") {
  IndexerProblem problem{kBf16, kBf16, 1, 2, 20, 3, 96};
  problem.k_start = {2, 0};
  problem.k_end = {18, 9};
  problem.k[5 * 96 + 1] = problem.k[19 * 96] = -NAN;
  problem.q.back() = NAN;
  for (const KernelPath path : fast_paths()) check_scores(problem, problem.run_scores(path));
}

TEST_CASE("indexer: decode walks over tiles of paged keys") {
  IndexerProblem problem{kBf16, kBf16, 2, 1, 792, 40, 128};
  problem.page_size = 24;
  problem.k_start = {-5, 520};
  problem.k_end = {515, 9999};
  check_scores(problem, problem.run_scores(KernelPath::automatic, use_one_workgroup));
}

TEST_CASE("indexer: pages of one key, on 4-byte boundaries") {
  for (const DType dtype : {kBf16, DType::e4m3fn}) {
    IndexerProblem problem{dtype, dtype, 2, 1, 70, 9, 128};
    problem.page_size = 1;
    problem.row_gap = 4 / element_bytes(dtype);
    for (const KernelPath path : {KernelPath::automatic, KernelPath::scalar}) {
      INFO(std::string(name_of(dtype)), ", ", std::string(name_of(path)));
      check_scores(problem, problem.run_scores(path));
    }
  }
}

TEST_CASE("indexer: packed pages with gaps between their rows, in words and in bytes") {
  for (const auto& [head_size, gap] : {std::pair{128, 12}, {77, 2}}) {
    IndexerProblem problem{DType::e4m3fn, DType::e4m3fn, 2, 1, 70, 9, head_size};
    problem.k_scale = random_values(DType::f32, 140, 4);
    problem.options.is_packed = true;
    problem.page_size = 35;
    problem.row_gap = gap;
    for (const KernelPath path : {KernelPath::automatic, KernelPath::scalar}) {
      INFO(std::string(name_of(path)), ", head size ", head_size);
      check_scores(problem, problem.run_scores(path));
    }
  }
}

TEST_CASE("indexer: shuffled pages, contiguous or with gaps between their rows") {
  constexpr DType kFn = DType::e4m3fn;
  constexpr DType kFnuz = DType::e4m3fnuz;
  for (const auto& [q_type, k_type, gap] :
       {std::tuple{kFn, kFn, 0}, {kFnuz, kFnuz, 0}, {kFnuz, kFn, 0}, {kFn, kFn, 4}}) {
    INFO(std::string(name_of(q_type)), ", ", std::string(name_of(k_type)), ", gap ", gap);
    IndexerProblem problem{q_type, k_type, 1, 1, 96, 9, 112};
    problem.k_scale = random_values(DType::f32, 96, 4);
    problem.options.is_shuffled = true;
    problem.page_size = 32;
    problem.row_gap = gap;
    check_scores(problem, problem.run_scores());
  }
}

TEST_CASE("indexer: a page that does not exist voids the sequence that sees it") {
  IndexerProblem problem{kBf16, kBf16, 3, 2, 48, 33, 128};
  problem.page_size = 8;
  problem.k_start = {0, 0, 17, 19, 0, 0};
  problem.k_end = {9, 3, 30, 32, 47, 48};
  // The second sequence sees none of its three.
  problem.table_changes = {{1, -1}, {6, -1}, {7, 18}, {10, -1}};
  Values expected = problem.expected_scores();
  std::replace_if(
      expected.begin(), expected.begin() + 96, [](double score) { return std::isfinite(score); }, NAN);
  for (const KernelPath path : fast_paths())
    CHECK_CLOSE(problem.run_scores(path), expected, {1e-5 * largest_magnitude(expected), 0});

  Values lists = problem.expected_topk(problem.run_scores(), 2);
  std::fill_n(lists.begin(), 4, -1);
  CHECK_CLOSE(problem.run_topk(2, 1 << 20), lists);
}

TEST_CASE("indexer: subnormal fp16 values count") {
  // In alternate columns, q's meet large keys and k's meet large queries. Then they meet only each other.
  for (const double large : {1000.0, 2e-5}) {
    IndexerProblem problem{DType::f16, DType::f16, 1, 1, 35, 20, 200};
    for (size_t i = 0; i < problem.q.size(); ++i)
      problem.q[i] = round_to(DType::f16, problem.q[i] * (i % 2 == 0 ? 2e-5 : large));
    for (size_t i = 0; i < problem.k.size(); ++i)
      problem.k[i] = round_to(DType::f16, problem.k[i] * (i % 2 == 0 ? large : 2e-5));
    for (const KernelPath path : fast_paths()) {
      INFO(std::string(name_of(path)), ", beside ", large);
      check_scores(problem, problem.run_scores(path));
    }
  }
}

TEST_CASE("indexer: each fp8 tensor is decoded by its own type") {
  IndexerProblem problem{DType::e4m3fnuz, DType::e4m3fn, 1, 2, 70, 9, 80};
  problem.k_scale = random_values(DType::f32, 70, 4);
  problem.k[3 * 80 + 7] = NAN;
  check_scores(problem, problem.run_scores());
}

TEST_CASE("indexer: fp8 of one format runs on that format's matrix units, where there are some") {
  for (const DType dtype : {DType::e4m3fn, DType::e4m3fnuz}) {
    INFO(std::string(name_of(dtype)));
    IndexerProblem problem{dtype, dtype, 1, 2, 70, 64, 128};
    problem.k_scale = random_values(DType::f32, 70, 4);
    problem.k[3 * 128 + 7] = NAN;
    const bool has_units = has_matrix_product(test_queue().device().family, dtype);
    const Values scores = problem.run_scores(KernelPath::automatic, [&](const IndexerPlan& plan) {
      CHECK(plan.scores.kernel.dtype == (has_units ? dtype : DType::f16));
    });
    check_scores(problem, scores);
    if (!test_queue().device().is_specialized) continue;
    problem.options.use_fast_accum = true;
    check_scores(problem, problem.run_scores(), 2e-3);
  }
}

TEST_CASE("indexer: takes weights of every width") {
  constexpr DType kFp8 = DType::e4m3fn;
  for (const auto& [type, weights] :
       {std::pair{kBf16, kBf16}, {kBf16, DType::f16}, {kFp8, kBf16}, {kFp8, kFp8}}) {
    const IndexerProblem problem{type, type, 1, 2, 20, 33, 128, weights};
    check_scores(problem, problem.run_scores());
  }
}

TEST_CASE("indexer: top-k lists the scores in order, a window of rows at a time") {
  IndexerProblem problem{kBf16, kBf16, 1, 3, 600, 2, 72};
  problem.k_start = {0, 590, 7};
  problem.k_end = {600, 600, 7};
  const Values expected = problem.expected_topk(problem.run_scores(), 20);
  CHECK_CLOSE(problem.run_topk(20, 2 * 600 * sizeof(float)), expected);
}

TEST_CASE("indexer: top-k sorts tied scores, or lists the same keys in rising order") {
  IndexerProblem problem{kBf16, kBf16, 1, 1, 300, 1, 72};
  problem.weights = {1};  // half of the scores are 0
  const Values scores = problem.run_scores();
  for (const bool sorted : {true, false})
    CHECK_CLOSE(problem.run_topk(200, 1 << 20, sorted), problem.expected_topk(scores, 200, sorted));
}

TEST_CASE("indexer: workgroups share top-k's long row") {
  IndexerProblem problem{kBf16, kBf16, 1, 1, 33000, 2, 72};
  problem.weights = {1, -1};
  problem.k_start = {4};
  problem.k_end = {8500};
  CHECK_CLOSE(problem.run_topk(90, 1 << 20, true, 2), problem.expected_topk(problem.run_scores(), 90));
}

}  // namespace
}  // namespace hipattn::test
