#include <cmath>
#include <functional>

#include "emulator/matrix_layouts.h"
#include "emulator/probe.h"
#include "support/values.h"

namespace hipattn::test {
namespace {

using probes::MatrixLane;

Coordinates locate(const OperandLayout& layout, int lane, int element) {
  Coordinates sum = {0, 0};
  for (const auto& [index, bits] : {std::pair{lane, &layout.lane_bits}, {element, &layout.element_bits}}) {
    for (size_t bit = 0; bit < bits->size(); ++bit) {
      if ((index >> bit & 1) != 0) sum = {sum[0] + (*bits)[bit][0], sum[1] + (*bits)[bit][1]};
    }
  }
  return sum;
}

// One builtin on one target.
class Instruction {
 public:
  using Bits = std::function<uint64_t(int workgroup, int row, int column)>;

  Instruction(const std::string& target, const MatrixLayout& layout)
      : layout_(layout), queue_(target, emulator_options()), lanes_(lanes_of(queue_)) {}

  int input_bytes() const { return layout_.input == "fp8" ? 1 : element_bytes(dtype()); }

  double value_of(uint64_t bits) const {
    if (layout_.input != "fp8") return decode(dtype(), bits);
    const bool fnuz = queue_.device().target == "gfx942";
    if (fnuz ? bits == 0x80 : bits % 0x80 == 0x7f) return NAN;
    const int exponent = static_cast<int>(bits / 8 % 16), bias = fnuz ? 8 : 7;
    const double fraction = static_cast<double>(bits % 8) / 8;
    const double size =
        exponent == 0 ? std::ldexp(fraction, 1 - bias) : std::ldexp(1 + fraction, exponent - bias);
    return bits >= 0x80 ? -size : size;
  }

  uint64_t bits_of(double value) const {
    if (layout_.input != "fp8") return encode(dtype(), value);
    uint64_t bits = 0;
    while (bits < 255 && value_of(bits) != value) ++bits;
    return bits;
  }

  std::vector<MatrixLane> deal(int workgroups, const Bits& a, const Bits& b, const Bits& c) const {
    std::vector<MatrixLane> lanes(static_cast<size_t>(workgroups) * lanes_);
    const auto fill = [&](const OperandLayout& layout, size_t offset, size_t bytes, const Bits& matrix) {
      for_each_element(layout, workgroups, [&](int workgroup, int lane, int element, Coordinates at) {
        const uint64_t bits = matrix(workgroup, at[0], at[1]);
        std::memcpy(reinterpret_cast<char*>(&lanes[lane]) + offset + element * bytes, &bits, bytes);
      });
    };
    fill(layout_.a, offsetof(MatrixLane, a), input_bytes(), a);
    fill(layout_.b, offsetof(MatrixLane, b), input_bytes(), b);
    fill(layout_.d, offsetof(MatrixLane, accumulator), sizeof(float), c);
    return lanes;
  }

  // Returns whether the target has the builtin.
  bool run(std::vector<MatrixLane>& lanes) {
    bool found = false;
    const probes::MatrixArgs args = {layout_.builtin.c_str(), lanes.data(), &found};
    const auto workgroups = static_cast<int64_t>(lanes.size()) / lanes_;
    queue_.launch({{"emulator/probes/matrix.h", "MatrixProbe"}, workgroups, lanes_, 0}, &args);
    return found;
  }

  // How many elements of D differ from `expected(workgroup, m, n)`.
  int count_wrong(std::vector<MatrixLane> lanes, const std::function<double(int, int, int)>& expected) {
    REQUIRE(run(lanes));
    int wrong = 0;
    const int workgroups = static_cast<int>(lanes.size()) / lanes_;
    for_each_element(layout_.d, workgroups, [&](int workgroup, int lane, int element, Coordinates at) {
      const double actual = lanes[lane].accumulator[element], wanted = expected(workgroup, at[0], at[1]);
      wrong += actual == wanted || (std::isnan(actual) && std::isnan(wanted)) ? 0 : 1;
    });
    return wrong;
  }

 private:
  DType dtype() const {
    return layout_.input == "f32" ? DType::f32 : layout_.input == "f16" ? DType::f16 : DType::bf16;
  }

  template <class Visit>
  void for_each_element(const OperandLayout& layout, int workgroups, const Visit& visit) const {
    for (int lane = 0; lane < lanes_; ++lane) {
      for (int element = 0; element < 1 << layout.element_bits.size(); ++element) {
        const Coordinates at = locate(layout, lane, element);
        for (int workgroup = 0; workgroup < workgroups; ++workgroup)
          visit(workgroup, workgroup * lanes_ + lane, element, at);
      }
    }
  }

  const MatrixLayout& layout_;
  EmulatorQueue queue_;
  int lanes_;
};

bool has(const std::string& target, const MatrixLayout& layout) {
  return layout.targets.find(target) != std::string::npos;
}

const MatrixLayout& layout_of(const std::string& builtin) {
  for (const MatrixLayout& layout : kMatrixLayouts) {
    if (layout.builtin == builtin) return layout;
  }
  throw std::out_of_range(builtin);
}

uint64_t zero(int /*workgroup*/, int /*row*/, int /*column*/) { return 0; }

TEST_CASE("each matrix builtin follows AMD's layout, and exists only on its targets") {
  // Small integers, so that every sum is exact.
  const Values noise = random_values(DType::f32, int64_t{3} * 32 * 32, 1, 3);
  const auto entry = [&](int matrix, int row, int column) {
    return std::fmod(std::round(noise[(matrix * 32 + row) * 32 + column]), 8);
  };
  for (const std::string& target : emulated_targets()) {
    for (const MatrixLayout& layout : kMatrixLayouts) {
      INFO(layout.builtin, " on ", target);
      Instruction instruction(target, layout);
      if (!has(target, layout)) {
        std::vector<MatrixLane> wave(64);
        CHECK_FALSE(instruction.run(wave));
        continue;
      }
      const auto lanes = instruction.deal(
          1, [&](int, int m, int k) { return instruction.bits_of(entry(0, m, k)); },
          [&](int, int k, int n) { return instruction.bits_of(entry(1, k, n)); },
          [&](int, int m, int n) { return encode(DType::f32, entry(2, m, n)); });
      CHECK(instruction.count_wrong(lanes, [&](int, int m, int n) {
        double sum = entry(2, m, n);
        for (int k = 0; k < layout.depth; ++k) sum += entry(0, m, k) * entry(1, k, n);
        return sum;
      }) == 0);
    }
  }
}

TEST_CASE("every input value is decoded, and gfx90a alone flushes subnormals") {
  const struct {
    std::string target, builtin;
    double smallest_kept;
  } cases[] = {
      {"gfx90a", "mfma_f32_32x32x8f16", 0x1p-14},
      {"gfx90a", "mfma_f32_32x32x8bf16_1k", 0x1p-126},
      {"gfx942", "mfma_f32_32x32x8f16", 0},
      {"gfx942", "mfma_f32_32x32x8bf16_1k", 0},
      {"gfx942", "mfma_f32_32x32x16_fp8_fp8", 0},
      {"gfx950", "mfma_f32_16x16x32_fp8_fp8", 0},
      {"gfx1201", "wmma_f32_16x16x16_fp8_fp8_w32_gfx12", 0},
  };
  for (const auto& each : cases) {
    INFO(each.builtin, " on ", each.target);
    const MatrixLayout& layout = layout_of(each.builtin);
    Instruction instruction(each.target, layout);
    const int workgroups = (1 << 8 * instruction.input_bytes()) / layout.tile;
    const uint64_t two = instruction.bits_of(2);
    std::vector<double> doubled;
    for (int bits = 0; bits < workgroups * layout.tile; ++bits) {
      const double value = instruction.value_of(bits);
      doubled.push_back(std::abs(value) < each.smallest_kept ? 0 : 2 * static_cast<float>(value));
    }
    // Doubled, so that an input's flush can't be mistaken for the result's.
    const auto lanes = instruction.deal(
        workgroups, [&](int workgroup, int m, int k) { return k == 0 ? workgroup * layout.tile + m : 0; },
        [&](int, int k, int) { return k == 0 ? two : 0; }, zero);
    CHECK(instruction.count_wrong(
              lanes, [&](int workgroup, int m, int) { return doubled[workgroup * layout.tile + m]; }) == 0);
  }
}

TEST_CASE("gfx90a flushes subnormal results of 16-bit instructions, but not of fp32 ones") {
  const auto count_wrong = [](const char* target, const char* builtin, double expected) {
    Instruction instruction(target, layout_of(builtin));
    const uint64_t tiny = instruction.bits_of(0x1p-65);
    const auto lanes = instruction.deal(
        1, [&](int, int, int k) { return k == 0 ? tiny : 0; }, [&](int, int, int) { return tiny; }, zero);
    return instruction.count_wrong(lanes, [&](int, int, int) { return expected; });
  };
  CHECK(count_wrong("gfx90a", "mfma_f32_16x16x16bf16_1k", 0) == 0);
  CHECK(count_wrong("gfx90a", "mfma_f32_16x16x4f32", 0x1p-130) == 0);
  CHECK(count_wrong("gfx942", "mfma_f32_16x16x16bf16_1k", 0x1p-130) == 0);
}

TEST_CASE("gfx11 WMMA operands that differ between half-waves are an error") {
  Instruction instruction("gfx1151", layout_of("wmma_f32_16x16x16_f16_w32"));
  std::vector<MatrixLane> lanes = instruction.deal(1, zero, zero, zero);
  SUBCASE("in A") { lanes[19].a[31] = 1; }
  SUBCASE("in B") { lanes[3].b[0] = 1; }
  CHECK_DEVICE_ERROR(instruction.run(lanes), "thread 19 must hold the same A and B as thread 3");
}

}  // namespace
}  // namespace hipattn::test
