// The merge of two partial results, against doubles.
#include "hipattn/merge.h"

#include <algorithm>
#include <cmath>

#include "hipattn/error.h"
#include "support/support.h"

namespace hipattn::test {
namespace {

constexpr int64_t kBatch = 2, kTokens = 7, kHeads = 3, kRows = kBatch * kTokens * kHeads;

int64_t lse_index(int64_t row) {
  return (row / (kTokens * kHeads) * kHeads + row % kHeads) * kTokens + row / kHeads % kTokens;
}

// The first rows have every pair of special values in their lse. A part that saw no key holds NaN.
class MergeRun {
 public:
  MergeRun(DType type_a, DType type_b, int64_t columns)
      : columns_(columns),
        a_(type_a, columns, 1),
        b_(type_b, columns, kSpecials),
        out_(type_a == type_b ? type_a : DType::f32, kRows * columns) {
    const std::array<int64_t, 4> size{kBatch, kTokens, kHeads, columns};
    const std::array<int64_t, 3> lse_size{kBatch, kHeads, kTokens};
    params = {a_.out_buffer.view<4>(size),     b_.out_buffer.view<4>(size), a_.lse_buffer.view<3>(lse_size),
              b_.lse_buffer.view<3>(lse_size), out_.view<4>(size),          lse_.view<3>(lse_size)};
  }

  void launch() const {
    launch_merge(params, plan_merge(params, test_queue().device()), nullptr, test_queue());
  }

  void launch_and_check() const {
    launch();
    Values out, lse(kRows);
    for (int64_t row = 0; row < kRows; ++row) {
      const double a = a_.log_mass(row), b = b_.log_mass(row);
      const double top = std::max({a, b, -1e300}), sum = std::exp(a - top) + std::exp(b - top);
      lse[lse_index(row)] = top + std::log(sum);
      const auto term = [&](const Part& part, int64_t column) {
        const double own = part.log_mass(row);
        return std::isinf(own) ? 0 : std::exp(own - top) / sum * part.out[row * columns_ + column];
      };
      for (int64_t column = 0; column < columns_; ++column)
        out.push_back(term(a_, column) + term(b_, column));
    }
    const Buffer& written = params.out.data == params.out_a.data ? a_.out_buffer : out_;
    CHECK_CLOSE(written.download(), out, {2e-6, epsilon(params.out.dtype) / 2});
    CHECK_CLOSE(lse_.download(), lse, {5e-7, epsilon(DType::f32) / 2});
  }

  void check_unchanged() const { CHECK_CLOSE(a_.out_buffer.download(), a_.out); }

  MergeParams params;

 private:
  static constexpr int64_t kSpecials = 5;

  struct Part {
    // It takes the next special value every `period` rows.
    Part(DType dtype, int64_t columns, int64_t period)
        : out(random_values(dtype, kRows * columns, period)),
          lse(random_values(DType::f32, kRows, period + 1, 3)),
          out_buffer(dtype, kRows * columns) {
      const std::array<double, kSpecials> specials{-INFINITY, INFINITY, NAN, 0x1p100, 0.5};
      for (int64_t row = 0; row < kSpecials * kSpecials; ++row) {
        lse[lse_index(row)] = specials[row / period % kSpecials];
        if (std::isinf(log_mass(row))) std::fill_n(out.begin() + row * columns, columns, NAN);
      }
      out_buffer.upload(out);
      lse_buffer.upload(lse);
    }

    double log_mass(int64_t row) const {
      const double own = lse[lse_index(row)];
      return std::isinf(own) ? -INFINITY : own;
    }

    Values out, lse;
    Buffer out_buffer, lse_buffer{DType::f32, kRows};
  };

  int64_t columns_;
  Part a_, b_;
  Buffer out_, lse_{DType::f32, kRows};
};

TEST_CASE("merge: each type, in wide loads and by elements") {
  for (const DType dtype : {DType::f16, DType::bf16, DType::f32}) {
    for (const int64_t columns : {128, 21}) {
      INFO(std::string(name_of(dtype)), ", head size ", columns);
      MergeRun(dtype, dtype, columns).launch_and_check();
    }
  }
}

TEST_CASE("merge: parts of different types give f32") {
  MergeRun(DType::f16, DType::bf16, 72).launch_and_check();
  MergeRun(DType::bf16, DType::f32, 13).launch_and_check();
}

TEST_CASE("merge: in place, in rows that take two workgroups") {
  MergeRun run(DType::f32, DType::f16, 2056);
  run.params.out = run.params.out_a;
  run.launch_and_check();
}

TEST_CASE("merge: a call that is refused writes nothing") {
  MergeRun run(DType::f32, DType::f32, 8);
  run.params.out = run.params.out_a;
  SUBCASE("out in a part's memory, with other strides") { run.params.out.stride = {8, 16, 16 * kTokens, 1}; }
  SUBCASE("lse in place") { run.params.lse = run.params.lse_a; }
  SUBCASE("a broadcast lse") { run.params.lse.stride[0] = 0; }
  SUBCASE("a narrower out") { run.params.out.dtype = DType::f16; }
  SUBCASE("a short lse") { run.params.lse.size[2] = 1; }
  CHECK_THROWS_AS(run.launch(), InvalidArgument);
  run.check_unchanged();
}

}  // namespace
}  // namespace hipattn::test
