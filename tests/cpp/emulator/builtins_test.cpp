#include <cfenv>
#include <cmath>
#include <functional>

#include "emulator/probe.h"
#include "support/compare.h"

namespace hipattn::test {
namespace {

using probes::Math;
using probes::Permute;
using Expected = std::function<uint64_t(int lane)>;

void check_permute(Queue& queue, Permute permute, const Expected& expected) {
  const int lanes = lanes_of(queue), threads = 2 * lanes;
  std::vector<uint64_t> results(threads);
  const probes::PermuteArgs args = {permute, results.data()};
  queue.launch({{"emulator/probes/builtins.h", "PermuteProbe"}, 1, threads, 0}, &args);
  for (int thread = 0; thread < threads; ++thread) {
    INFO("permute ", static_cast<int>(permute), " on ", queue.device().target, ", thread ", thread);
    REQUIRE(results[thread] == expected(thread % lanes));
  }
}

// Each group of as many lanes as there are `sources` reads those of its own lanes.
Expected repeating(const std::vector<int>& sources) {
  const int group = static_cast<int>(sources.size());
  return [=](int lane) { return lane / group * group + sources[lane % group]; };
}

TEST_CASE("lane permutes") {
  for (const std::string& target : emulated_targets()) {
    EmulatorQueue queue(target, emulator_options());
    const int lanes = lanes_of(queue);
    const uint64_t every_third = lanes == 64 ? 0x9249249249249249 : 0x49249249;
    check_permute(queue, Permute::readfirstlane, [](int) { return 100; });
    check_permute(queue, Permute::ballot_w64, [&](int) { return every_third; });
    check_permute(queue, Permute::bpermute_reversed, [&](int lane) { return lanes - 1 - lane; });
    check_permute(queue, Permute::bpermute_past_the_wave, [&](int lane) { return (lane + 1) % lanes; });
    check_permute(queue, Permute::swizzle_xor_5, repeating({5, 4, 7, 6, 1, 0, 3, 2}));
    check_permute(queue, Permute::swizzle_and_or, repeating({2, 3, 2, 3, 2, 3, 2, 3}));
    if (lanes == 64) continue;
    check_permute(queue, Permute::ballot_w32, [&](int) { return every_third; });
    check_permute(queue, Permute::permlanex16_reversed, [](int lane) { return 31 - lane; });
  }
}

TEST_CASE("gfx950's swap") {
  // The value in the first lane of each row of 16.
  const auto rows = [](const std::vector<uint64_t>& first, const std::vector<uint64_t>& second) {
    return [=](int lane) { return (second[lane / 16] + lane % 16) << 32 | (first[lane / 16] + lane % 16); };
  };
  EmulatorQueue queue("gfx950", emulator_options());
  check_permute(queue, Permute::permlane16_swap, rows({0, 100, 32, 132}, {16, 116, 48, 148}));
}

uint32_t evaluate_bits(Math math, uint32_t x, uint32_t y, uint32_t z, const char* target = "gfx1030") {
  EmulatorQueue queue(target, emulator_options());
  uint32_t result = 0;
  const probes::MathArgs args = {math, x, y, z, &result};
  queue.launch({{"emulator/probes/builtins.h", "MathProbe"}, 1, lanes_of(queue), 0}, &args);
  return result;
}

float evaluate(Math math, float x, float y = 0, float z = 0) {
  return same_bits<float>(
      evaluate_bits(math, same_bits<uint32_t>(x), same_bits<uint32_t>(y), same_bits<uint32_t>(z)));
}

TEST_CASE("transcendentals take and give no subnormals") {
  CHECK(evaluate(Math::exp2, 3) == 8);
  CHECK(evaluate(Math::exp2, -126) == 0x1p-126F);
  CHECK(evaluate(Math::exp2, -126.5F) == 0);
  CHECK(evaluate(Math::exp2, -INFINITY) == 0);
  CHECK(std::isnan(evaluate(Math::exp2, NAN)));
  CHECK(evaluate(Math::log2, 8) == 3);
  CHECK(evaluate(Math::log2, 0x1p-127F) == -INFINITY);
  CHECK(evaluate(Math::rcp, -4) == -0.25F);
  CHECK(evaluate(Math::rcp, -0x1p-127F) == -INFINITY);
  CHECK(evaluate(Math::rcp, 0x1p127F) == 0);
}

TEST_CASE("byte permutes and dot products") {
  CHECK(evaluate_bits(Math::perm, 0x77665544, 0x33221100, 0x05040100) == 0x55441100);
  CHECK(evaluate_bits(Math::perm, 0x77665544, 0x33221100, 0x00070302) == 0x00773322);
  CHECK(evaluate_bits(Math::perm, 0x77665544, 0x33221100, 0x0c0dff06) == 0x00ffff66);
  CHECK(evaluate_bits(Math::perm, 0x00008000, 0x80000000, 0x0b0a0908) == 0x00ffff00);
  // (1, 2) . (3, -0.5) + 10
  CHECK(same_bits<float>(evaluate_bits(Math::dot2, 0x40003c00, 0xb8004200, same_bits<uint32_t>(10.0F))) ==
        12);
}

// `widen` takes four codes, and gives the value of the one in the named byte.
template <class Widen>
void check_every_code(DType format, const Widen& widen) {
  Values values, expected;
  for (uint32_t code = 0; code < 256; ++code) {
    const uint32_t byte = (code + code / 4) % 4;
    values.push_back(widen((0x11223344 & ~(0xffU << 8 * byte)) | code << 8 * byte, byte));
    expected.push_back(decode(format, code));
  }
  CHECK_CLOSE(values, expected);
}

TEST_CASE("fp8 widens to float32 in the target's own format") {
  for (const auto& each : {std::pair("gfx942", DType::e4m3fnuz), {"gfx1201", DType::e4m3fn}}) {
    check_every_code(each.second, [&](uint32_t codes, uint32_t byte) {
      return same_bits<float>(evaluate_bits(Math::fp8_to_float, codes, byte / 2, byte % 2, each.first));
    });
  }
}

TEST_CASE("gfx950 widens fp8 to 16 bits, times a scale") {
  for (const auto& each : {std::pair(Math::fp8_to_halves, DType::f16), {Math::fp8_to_bfloats, DType::bf16}}) {
    check_every_code(DType::e4m3fn, [&](uint32_t codes, uint32_t byte) {
      const uint32_t pair = evaluate_bits(each.first, codes, byte / 2, same_bits<uint32_t>(4.0F), "gfx950");
      return decode(each.second, pair >> 16 * (byte % 2) & 0xffff) / 4;
    });
  }
}

TEST_CASE("a pair packs toward zero") {
  const auto pack = [](float first, float second) {
    return evaluate_bits(Math::pack_toward_zero, same_bits<uint32_t>(first), same_bits<uint32_t>(second), 0,
                         "gfx942");
  };
  CHECK(pack(1, -2) == 0xc0003c00);
  CHECK(pack(2 - 0x1p-20F, -2 + 0x1p-20F) == 0xbfff3fff);
  CHECK(pack(1e6F, -INFINITY) == 0xfc007bff);
  CHECK(pack(0x1.fp-25F, 0x1.fp-24F) == 0x00010000);
}

TEST_CASE("only an explicit multiply-add is fused") {
  constexpr float kAbove = 1 + 0x1p-13F, kBelow = 1 - 0x1p-13F;
  CHECK(evaluate(Math::fused, kAbove, kBelow, -1) == -0x1p-26F);
  CHECK(evaluate(Math::unfused, kAbove, kBelow, -1) == 0);
}

TEST_CASE("the caller's floating-point mode neither reaches a kernel nor changes") {
  std::fesetround(FE_UPWARD);
  const float sum = evaluate(Math::unfused, 1, 1, 0x1p-30F);
  const int mode = std::fegetround();
  std::fesetround(FE_TONEAREST);
  CHECK(sum == 1);
  CHECK(mode == FE_UPWARD);
}

}  // namespace
}  // namespace hipattn::test
