// The append to named slots, which must be exact.
#include <cmath>

#include "hipattn/kv_cache.h"
#include "support/support.h"

namespace hipattn::test {
namespace {

constexpr int kPages = 4, kPageSize = 3, kHeads = 2, kTokens = 8;

// The new rows and the cache of K or of V.
struct Side {
  Side(DType dtype, DType stored, int width, Values rows, Values scales)
      : columns(width),
        tokens(std::move(rows)),
        descales(std::move(scales)),
        expected(random_values(stored, int64_t{kPages} * kPageSize * kHeads * columns, 1)),
        token_buffer(dtype, tokens),
        descale_buffer(DType::f32, descales),
        cache(stored, expected) {}

  TensorView<3> token_view() const { return token_buffer.view<3>({kTokens, kHeads, columns}); }
  TensorView<4> cache_view() const { return cache.view<4>({kPages, kPageSize, kHeads, columns}); }

  void check(const Values& slots) {
    const int row = kHeads * columns;
    for (size_t token = 0; token < slots.size(); ++token) {
      if (slots[token] < 0 || slots[token] >= kPages * kPageSize) continue;
      for (int index = 0; index < row; ++index) {
        const double descale = is_fp8(cache.dtype()) ? descales[token * kHeads + index / columns] : 1;
        expected[static_cast<size_t>(slots[token]) * row + index] =
            round_to(cache.dtype(), tokens[token * row + index] / descale);
      }
    }
    CHECK_CLOSE(cache.download(), expected);
  }

  int columns;
  Values tokens, descales, expected;
  Buffer token_buffer, descale_buffer, cache;
};

void append_and_check(Side keys, Side values, DType slot_type, const Values& slots) {
  const Buffer slot_buffer(slot_type, slots);
  const int64_t count = slot_buffer.count();
  SlotAppendParams params{keys.token_view(), values.token_view(), keys.cache_view(), values.cache_view(),
                          slot_buffer.view<1>({count})};
  if (is_fp8(params.k.dtype)) {
    params.k_descale = keys.descale_buffer.view<2>({count, kHeads});
    params.v_descale = values.descale_buffer.view<2>({count, kHeads});
  }
  const SlotAppendPlan plan = plan_slot_append(params, test_queue().device());
  CHECK(std::string(plan.append.kernel.body) == "CacheAppend");
  launch_slot_append(params, plan, nullptr, test_queue());
  keys.check(slots);
  values.check(slots);
}

Side random_side(DType dtype, DType stored, int columns) {
  Values descales;
  for (int index = 0; index < kTokens * kHeads; ++index) descales.push_back((1 + index + columns) / 64.0);
  return {dtype, stored, columns, random_values(dtype, int64_t{kTokens} * kHeads * columns, columns),
          descales};
}

TEST_CASE("slot append: tokens with no slot, or with one outside the cache, are skipped") {
  for (const auto& [dtype, stored] : {std::pair(DType::f32, DType::f32),
                                      {DType::bf16, DType::bf16},
                                      {DType::bf16, DType::e4m3fn},
                                      {DType::f16, DType::e4m3fnuz}}) {
    append_and_check(random_side(dtype, stored, 48), random_side(dtype, stored, 19), DType::i32,
                     {11, -1, 0, 12, 4, -9, 5});
    // The low word of the first would be a slot.
    append_and_check(random_side(dtype, stored, 19), random_side(dtype, stored, 48), DType::i64,
                     {0x1p32 + 2, 7, -1, 3});
  }
}

// Every code's value, the tie above it and that tie's two neighbours, and then what lies past the last code.
Side rounding_side(DType dtype, DType stored, double sign) {
  constexpr int kColumns = 40;
  Values values;
  for (int code = 0; code < 127; ++code) {
    const double tie = (decode(stored, code) + decode(stored, code + 1)) / 2;
    values.insert(values.end(),
                  {decode(stored, code), tie, tie * (1 - epsilon(dtype)), tie * (1 + epsilon(dtype))});
  }
  values.insert(values.end(), {240, 248, 256, 464, 480, 30000, INFINITY, NAN, 0x1p-20});
  values.resize(size_t{kTokens} * kHeads * kColumns);
  for (double& value : values) value = round_to(dtype, 2 * sign * value);
  return {dtype, stored, kColumns, values, Values(size_t{kTokens} * kHeads, 2)};
}

TEST_CASE("slot append: fp8 rounds to nearest, with ties to even, and saturates") {
  for (const DType dtype : {DType::f16, DType::bf16}) {
    for (const DType stored : {DType::e4m3fn, DType::e4m3fnuz}) {
      append_and_check(rounding_side(dtype, stored, 1), rounding_side(dtype, stored, -1), DType::i32,
                       {7, 6, 5, 4, 3, 2, 1, 0});
    }
  }
}

}  // namespace
}  // namespace hipattn::test
