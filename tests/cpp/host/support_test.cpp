// The harness judges every kernel, so its own arithmetic is checked against known bits.
#include <doctest/doctest.h>

#include <cmath>

#include "support/compare.h"
#include "support/values.h"

namespace hipattn::test {
namespace {

TEST_CASE("support: floats have their IEEE bits") {
  CHECK(encode(DType::f16, 1) == 0x3c00);
  CHECK(encode(DType::f16, -65504) == 0xfbff);
  CHECK(encode(DType::f16, 0x1p-24) == 0x0001);
  CHECK(encode(DType::f16, 65520) == 0x7c00);
  CHECK(encode(DType::bf16, -2.5) == 0xc020);
  CHECK(encode(DType::f32, 0.1) == 0x3dcccccd);
}

TEST_CASE("support: ties round to even") {
  for (const DType dtype : {DType::f16, DType::bf16, DType::f32}) {
    CHECK(round_to(dtype, 1 + 0.5 * epsilon(dtype)) == 1);
    CHECK(round_to(dtype, 1 + 1.5 * epsilon(dtype)) == 1 + 2 * epsilon(dtype));
  }
}

TEST_CASE("support: every 16-bit number survives decoding and encoding") {
  for (const DType dtype : {DType::f16, DType::bf16}) {
    int numbers = 0;
    for (uint64_t bits = 0; bits <= 0xffff; ++bits) {
      const double value = decode(dtype, bits);
      if (!std::isnan(value) && encode(dtype, value) == bits) ++numbers;
    }
    const int nans = dtype == DType::f16 ? 2 * 1023 : 2 * 127;
    CHECK(numbers == 0x10000 - nans);
  }
}

TEST_CASE("support: random values follow the seed") {
  CHECK(random_values(DType::bf16, 8, 1) == random_values(DType::bf16, 8, 1));
  CHECK(random_values(DType::bf16, 8, 1) != random_values(DType::bf16, 8, 2));
}

TEST_CASE("support: a comparison lets no NaN, infinity or missing value pass") {
  CHECK_CLOSE({1.05, -INFINITY, NAN}, {1, -INFINITY, NAN}, {0, 0.1});
  CHECK(mismatches({1, 3}, {1, 2}, {0.5, 0.1}) == "[1] is 3, not 2; 1 of 2 values miss");
  CHECK_FALSE(mismatches({NAN}, {1}, {1, 1}).empty());
  CHECK_FALSE(mismatches({1}, {INFINITY}, {1, 1}).empty());
  CHECK_FALSE(mismatches({1}, {1, 1}).empty());
}

}  // namespace
}  // namespace hipattn::test
