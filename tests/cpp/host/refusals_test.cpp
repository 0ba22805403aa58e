// What only a C++ caller can get wrong. Nothing may be launched.
#include <doctest/doctest.h>

#include "hipattn/attention.h"
#include "hipattn/error.h"

namespace hipattn::test {
namespace {

using doctest::Contains;

struct RefusedAttention : Queue {
  RefusedAttention() {
    params.q = params.k = params.v = params.out = dense_view<4>(nullptr, DType::f32, {2, 3, 2, 8});
    params.lse = dense_view<3>(nullptr, DType::f32, {2, 2, 3});
  }
  const Device& device() const override { return gpu; }
  void launch(const Launch& /*launch*/, const void* /*args*/) override { FAIL("a kernel was launched"); }

  void check(const char* words, void* workspace = nullptr) {
    CHECK_THROWS_WITH_AS(launch_attention(params, plan_attention(params, gpu), workspace, *this),
                         Contains(words), InvalidArgument);
  }

  Device gpu = describe_device("gfx942", 304);
  AttentionParams params;
};

TEST_CASE_FIXTURE(RefusedAttention, "refusals: a workspace that is absent or misaligned") {
  alignas(16) char workspace[32];
  params.key_splits = 2;
  check("bytes of workspace");
  check("aligned to 16 bytes", workspace + 8);
}

TEST_CASE_FIXTURE(RefusedAttention, "refusals: a softmax state that is not dense") {
  for (const int dim : {0, 1, 2, 3}) {
    params.softmax_state = dense_view<4>(nullptr, DType::f32, {2, 2, 3, 2});
    params.softmax_state->stride[dim] += dim == 0 ? 1 : 2;
    check("softmax_state must be dense");
  }
}

TEST_CASE_FIXTURE(RefusedAttention, "refusals: a negative size") {
  params.k.size[1] = params.v.size[1] = -3;
  check("the key length must not be negative");
}

TEST_CASE_FIXTURE(RefusedAttention, "refusals: sizes whose product wraps to 0") {
  params.k.size[1] = params.v.size[1] = int64_t{1} << 30;
  params.block_table = dense_view<2>(nullptr, DType::i32, {2, int64_t{1} << 34});
  check("the number of keys that block_table reaches");
}

}  // namespace
}  // namespace hipattn::test
