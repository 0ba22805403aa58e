// The rotary embedding, against doubles.
#include "hipattn/rotary.h"

#include <cmath>

#include "support/support.h"

namespace hipattn::test {
namespace {

constexpr int64_t kTokens = 23, kHeads = 3, kPositions = 30;

class RotaryRun {
 public:
  RotaryRun(DType dtype, DType table_type, int64_t columns, int64_t pairs)
      : x_(random_values(dtype, kTokens * kHeads * columns, 1)),
        cos_(random_values(table_type, kPositions * pairs, 2)),
        sin_(random_values(table_type, kPositions * pairs, 3)),
        x_buffer_(dtype, x_),
        cos_buffer_(table_type, cos_),
        sin_buffer_(table_type, sin_),
        out_(dtype, x_buffer_.count()) {
    params.x = x_buffer_.view<4>({1, kTokens, kHeads, columns});
    params.cos = cos_buffer_.view<2>({kPositions, pairs});
    params.sin = sin_buffer_.view<2>({kPositions, pairs});
    params.out = out_.view<4>(params.x.size);
  }

  // `position_of(token)` is kCopied for a token of no sequence.
  template <class Position>
  void check(const Position& position_of) const {
    launch_rotary(params, plan_rotary(params, test_queue().device()), nullptr, test_queue());
    const int64_t columns = params.x.size[3], pairs = params.cos.size[1];
    Values expected = x_;
    for (int64_t row = 0; row < kTokens * kHeads; ++row) {
      const int64_t position = position_of(row / kHeads);
      for (int64_t pair = 0; pair < pairs && position != kCopied; ++pair) {
        const int64_t first = row * columns + (params.interleaved ? 2 * pair : pair);
        const int64_t second = first + (params.interleaved ? 1 : pairs);
        const bool exists = position >= 0 && position < kPositions;
        const double cos = exists ? cos_[position * pairs + pair] : NAN;
        const double sin = exists ? sin_[position * pairs + pair] * (params.conjugate ? -1 : 1) : NAN;
        expected[first] = x_[first] * cos - x_[second] * sin;
        expected[second] = x_[second] * cos + x_[first] * sin;
      }
    }
    const Buffer& written = params.out.data == params.x.data ? x_buffer_ : out_;
    CHECK_CLOSE(written.download(), expected, {1e-6, epsilon(params.x.dtype) / 2});
  }

  static constexpr int64_t kCopied = -1000;
  RotaryParams params;

 private:
  Values x_, cos_, sin_;
  Buffer x_buffer_, cos_buffer_, sin_buffer_, out_;
};

TEST_CASE("rotary: each type and pairing, in wide loads and by elements") {
  for (const DType dtype : {DType::f16, DType::bf16, DType::f32}) {
    for (const auto& [columns, pairs] : {std::pair(72, 24), std::pair(45, 11)}) {
      for (const bool interleaved : {false, true}) {
        INFO(std::string(name_of(dtype)), ", head size ", columns, ", interleaved ", interleaved);
        RotaryRun run(dtype, interleaved ? DType::f32 : DType::bf16, columns, pairs);
        run.params.interleaved = interleaved;
        run.check([](int64_t token) { return token; });
      }
    }
  }
}

TEST_CASE("rotary: packed sequences turn back in place, and positions outside the tables give NaN") {
  RotaryRun run(DType::f16, DType::f16, 64, 16);
  const Buffer offsets(DType::i32, Values{1, 6, 6, 15, 21}), firsts(DType::i64, Values{-2, 0, 3, 27});
  run.params.offsets = offsets.view<1>({5});
  run.params.first_positions = firsts.view<1>({4});
  run.params.conjugate = true;
  run.params.out = run.params.x;
  run.check([](int64_t token) {
    if (token < 1 || token >= 21) return RotaryRun::kCopied;
    if (token < 6) return token - 1 - 2;
    return token < 15 ? token - 6 + 3 : token - 15 + 27;
  });
}

}  // namespace
}  // namespace hipattn::test
