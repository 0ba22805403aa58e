#include "support/values.h"

#include <algorithm>
#include <cmath>
#include <random>

namespace hipattn::test {
namespace {

// An IEEE binary format. The conversions use arithmetic, so they share no bit tricks with the kernels'.
struct FloatFormat {
  int exponent_bits, fraction_bits;

  int lowest_exponent() const { return 2 - (1 << (exponent_bits - 1)); }
  uint64_t implicit_one() const { return uint64_t{1} << fraction_bits; }
  uint64_t sign() const { return implicit_one() << exponent_bits; }
  uint64_t infinity() const { return sign() - implicit_one(); }
};

FloatFormat format_of(DType dtype) {
  if (dtype == DType::f16) return {5, 10};
  return dtype == DType::bf16 ? FloatFormat{8, 7} : FloatFormat{8, 23};
}

uint64_t encode_magnitude(FloatFormat format, double magnitude) {
  if (std::isnan(magnitude)) return format.sign() - 1;
  if (std::isinf(magnitude)) return format.infinity();
  if (magnitude == 0) return 0;
  const int exponent = std::max(std::ilogb(magnitude), format.lowest_exponent());
  const auto steps = static_cast<uint64_t>(std::rint(std::ldexp(magnitude, format.fraction_bits - exponent)));
  // The implicit one in `steps` carries into the exponent's field.
  return std::min((exponent - format.lowest_exponent()) * format.implicit_one() + steps, format.infinity());
}

double decode_magnitude(FloatFormat format, uint64_t bits) {
  if (bits >= format.infinity()) return bits == format.infinity() ? INFINITY : NAN;
  const int binade = std::max(static_cast<int>(bits >> format.fraction_bits) - 1, 0);
  const uint64_t steps = bits - binade * format.implicit_one();
  return std::ldexp(static_cast<double>(steps), binade + format.lowest_exponent() - format.fraction_bits);
}

// Neither fp8 format has an infinity.
double decode_fp8(DType dtype, uint64_t bits) {
  const bool is_fnuz = dtype == DType::e4m3fnuz;
  const int exponent = static_cast<int>(bits >> 3 & 15), fraction = static_cast<int>(bits & 7);
  if (is_fnuz ? (bits & 0xff) == 0x80 : (bits & 0x7f) == 0x7f) return (bits & 0x80) != 0 ? -NAN : NAN;
  const double magnitude =
      std::ldexp(exponent == 0 ? 2 * fraction : 8 + fraction, exponent - (is_fnuz ? 11 : 10));
  return (bits & 0x80) != 0 ? -magnitude : magnitude;
}

uint64_t encode_fp8(DType dtype, double value) {
  const bool is_fnuz = dtype == DType::e4m3fnuz;
  const uint64_t sign = std::signbit(value) ? 0x80 : 0;
  if (std::isnan(value)) return is_fnuz ? 0x80 : sign | 0x7f;
  uint64_t bits = 0;
  for (; bits < 0x7f; ++bits) {
    const double halfway = (decode_fp8(dtype, bits) + decode_fp8(dtype, bits + 1)) / 2;
    if (!(std::abs(value) > halfway || (std::abs(value) == halfway && bits % 2 == 1))) break;
  }
  return is_fnuz && bits == 0 ? 0 : sign | bits;
}

}  // namespace

uint64_t encode(DType dtype, double value) {
  if (is_fp8(dtype)) return encode_fp8(dtype, value);
  if (dtype == DType::boolean) return value != 0 ? 1 : 0;
  if (dtype == DType::i32 || dtype == DType::i64) return std::llrint(value);
  const FloatFormat format = format_of(dtype);
  return (std::signbit(value) ? format.sign() : 0) | encode_magnitude(format, std::abs(value));
}

double decode(DType dtype, uint64_t bits) {
  if (is_fp8(dtype)) return decode_fp8(dtype, bits);
  if (dtype == DType::boolean) return static_cast<uint8_t>(bits);
  if (dtype == DType::i32) return static_cast<int32_t>(bits);
  if (dtype == DType::i64) return static_cast<double>(static_cast<int64_t>(bits));
  const FloatFormat format = format_of(dtype);
  const double magnitude = decode_magnitude(format, bits & (format.sign() - 1));
  return (bits & format.sign()) != 0 ? -magnitude : magnitude;
}

double epsilon(DType dtype) { return std::ldexp(1.0, -format_of(dtype).fraction_bits); }

Values random_values(DType dtype, int64_t count, uint64_t seed, double scale) {
  std::mt19937_64 generator(seed);
  std::normal_distribution<double> normal;
  Values values(count);
  for (double& value : values) {
    const double draw = normal(generator);
    value = round_to(dtype, dtype == DType::boolean ? std::max(draw, 0.0) : scale * draw);
  }
  return values;
}

}  // namespace hipattn::test
