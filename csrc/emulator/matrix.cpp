// AMD's instructions differ in which k each element of a lane holds, but A and B always agree. That changes
// only the order of a sum, so here a lane's elements are simply consecutive in k.
#include "emulator/matrix.h"

#include <array>
#include <cmath>
#include <cstring>
#include <limits>

namespace hipattn::emulator {
namespace {

constexpr int kMaxDepth = 32;

using Floats = float __attribute__((vector_size(16)));
using Words = int32_t __attribute__((vector_size(16)));
using Halves = uint16_t __attribute__((vector_size(8)));

constexpr int32_t kSign = std::numeric_limits<int32_t>::min();
constexpr int32_t kExponent = 0x7f800000;

template <class Value>
Value load(const void* address) {
  Value value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

Floats flush_subnormals(Floats values) {
  const Words bits = reinterpret_cast<Words>(values);
  return reinterpret_cast<Floats>(bits & (((bits & kExponent) != 0) | kSign));
}

Floats widen_f16(Words bits, bool flush) {
  constexpr int32_t kRebias = (127 - 15) << 23;
  const Words magnitude = bits & 0x7fff;
  const Words is_subnormal = magnitude < 0x0400;
  const Words normal = ((magnitude << 13) + kRebias) | ((magnitude >= 0x7c00) & kExponent);
  const Floats subnormal = __builtin_convertvector(magnitude, Floats) * (flush ? 0.0f : 0x1p-24f);
  const Words widened = (is_subnormal & reinterpret_cast<Words>(subnormal)) | (~is_subnormal & normal);
  return reinterpret_cast<Floats>(widened | ((bits > 0x7fff) & kSign));
}

std::array<float, 256> fp8_values(Element format) noexcept {
  const bool fnuz = format == Element::e4m3fnuz;
  std::array<float, 256> values{};
  for (int byte = 0; byte < 256; ++byte) {
    const int exponent = byte >> 3 & 15, mantissa = byte & 7;
    const int significand = exponent == 0 ? 2 * mantissa : 8 + mantissa;
    const float magnitude = std::ldexp(static_cast<float>(significand), exponent - (fnuz ? 11 : 10));
    const bool is_nan = fnuz ? byte == 0x80 : (byte & 0x7f) == 0x7f;
    values[byte] = is_nan ? NAN : byte >= 0x80 ? -magnitude : magnitude;
  }
  return values;
}

const std::array<float, 256> kE4m3fn = fp8_values(Element::e4m3fn);
const std::array<float, 256> kE4m3fnuz = fp8_values(Element::e4m3fnuz);

// Elements `first` to `first + 3` of a lane's operand.
template <Element Type>
Floats widen(const void* operand, int first, bool flush) {
  if constexpr (Type == Element::f16 || Type == Element::bf16) {
    const Words bits =
        __builtin_convertvector(load<Halves>(static_cast<const uint16_t*>(operand) + first), Words);
    if (Type == Element::f16) return widen_f16(bits, flush);
    const Floats values = reinterpret_cast<Floats>((bits & 0x7fff) << 16 | ((bits > 0x7fff) & kSign));
    return flush ? flush_subnormals(values) : values;
  } else {
    const std::array<float, 256>& values = Type == Element::e4m3fn ? kE4m3fn : kE4m3fnuz;
    const uint8_t* bytes = static_cast<const uint8_t*>(operand) + first;
    return Floats{values[bytes[0]], values[bytes[1]], values[bytes[2]], values[bytes[3]]};
  }
}

// The row of D in `element` of a lane in `group`, one of the wavefront's `groups` of as many lanes as D is
// wide.
int result_row(RowRun row_run, int groups, int group, int element) {
  const int run = static_cast<int>(row_run);
  return (element & -run) * groups + group * run + (element & (run - 1));
}

// fp32 products are rounded into the accumulator one by one.
void multiply_f32(const MatrixOperands* const* lanes, int wave_size) {
  const int tile = lanes[0]->instruction->tile, groups = wave_size / tile;
  for (int lane = 0; lane < wave_size; ++lane) {
    for (int element = 0; element < tile / groups; ++element) {
      const int row = result_row(RowRun::four, groups, lane / tile, element);
      float& sum = lanes[lane]->accumulator[element];
      for (int k = 0; k < groups; ++k) {
        sum = std::fma(load<float>(lanes[k * tile + row]->a), load<float>(lanes[k * tile + lane % tile]->b),
                       sum);
      }
    }
  }
}

// Narrow products are exact in fp32. They are summed first, and added to the accumulator once.
template <int Tile, Element Type>
void multiply_narrow(const MatrixOperands* const* lanes, int wave_size) {
  const MatrixInstruction instruction = *lanes[0]->instruction;
  const bool flush = instruction.flushes_subnormals;
  float a[kMaxDepth][Tile], b[Tile][kMaxDepth];  // both transposed
  for (int lane = 0; lane / Tile * instruction.lane_depth < instruction.depth; ++lane) {
    for (int first = 0; first < instruction.lane_depth; first += 4) {
      const int k = lane / Tile * instruction.lane_depth + first, index = lane % Tile;
      const Floats from_a = widen<Type>(lanes[lane]->a, first, flush);
      const Floats from_b = widen<Type>(lanes[lane]->b, first, flush);
#pragma GCC unroll 4
      for (int step = 0; step < 4; ++step) a[k + step][index] = from_a[step];
      std::memcpy(&b[index][k], &from_b, sizeof from_b);
    }
  }

  const int groups = wave_size / Tile;
  for (int column = 0; column < Tile; ++column) {
    Floats sums[Tile / 4] = {};
    for (int k = 0; k < instruction.depth; ++k) {
#pragma GCC unroll 8
      for (int row = 0; row < Tile; row += 4) sums[row / 4] += load<Floats>(&a[k][row]) * b[column][k];
    }
    float rows[Tile];
    std::memcpy(rows, sums, sizeof rows);
    for (int group = 0; group < groups; ++group) {
      float* accumulator = lanes[group * Tile + column]->accumulator;
      for (int first = 0; first * groups < Tile; first += 4) {
        const float* row = &rows[result_row(instruction.row_run, groups, group, first)];
        const Floats products = instruction.row_run == RowRun::one
                                    ? Floats{row[0], row[groups], row[2 * groups], row[3 * groups]}
                                    : load<Floats>(row);
        const Floats addend = load<Floats>(accumulator + first);
        const Floats result =
            flush ? flush_subnormals(flush_subnormals(addend) + products) : addend + products;
        std::memcpy(accumulator + first, &result, sizeof result);
      }
    }
  }
}

template <int Tile>
void multiply_tile(const MatrixOperands* const* lanes, int wave_size) {
  switch (lanes[0]->instruction->element) {
    case Element::f32:
      return multiply_f32(lanes, wave_size);
    case Element::f16:
      return multiply_narrow<Tile, Element::f16>(lanes, wave_size);
    case Element::bf16:
      return multiply_narrow<Tile, Element::bf16>(lanes, wave_size);
    case Element::e4m3fn:
      return multiply_narrow<Tile, Element::e4m3fn>(lanes, wave_size);
    case Element::e4m3fnuz:
      return multiply_narrow<Tile, Element::e4m3fnuz>(lanes, wave_size);
  }
}

}  // namespace

int first_lane_with_bad_copy(const MatrixOperands* const* lanes, int wave_size) {
  constexpr size_t kOperandBytes = 32;  // only gfx11's 16-bit instructions have copies
  const MatrixInstruction& instruction = *lanes[0]->instruction;
  if (instruction.lane_depth != instruction.depth) return -1;
  for (int lane = instruction.tile; lane < wave_size; ++lane) {
    const MatrixOperands& original = *lanes[lane - instruction.tile];
    if (std::memcmp(lanes[lane]->a, original.a, kOperandBytes) != 0 ||
        std::memcmp(lanes[lane]->b, original.b, kOperandBytes) != 0) {
      return lane;
    }
  }
  return -1;
}

void multiply_across_wave(const MatrixOperands* const* lanes, int wave_size) {
  if (lanes[0]->instruction->tile == 16) return multiply_tile<16>(lanes, wave_size);
  multiply_tile<32>(lanes, wave_size);
}

}  // namespace hipattn::emulator
