#include <cmath>

#include "support/support.h"

namespace hipattn::test {
namespace {

TEST_CASE("buffer: starts as NaN, so that an element no kernel wrote shows") {
  for (const DType dtype : {DType::f16, DType::bf16, DType::f32}) {
    CHECK_CLOSE(Buffer(dtype, 5).download(), Values(5, NAN));
  }
}

TEST_CASE("buffer: gives back what was uploaded") {
  for (const DType dtype : {DType::f16, DType::bf16, DType::f32, DType::boolean, DType::i32, DType::i64}) {
    for (const int count : {0, 37}) {
      const Values values = random_values(dtype, count, 1, 100);
      CHECK_CLOSE(Buffer(dtype, values).download(), values);
    }
  }
}

}  // namespace
}  // namespace hipattn::test
