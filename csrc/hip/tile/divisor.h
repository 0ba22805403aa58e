// Division by a number that the host knows, as a multiplication: GPUs have no integer divider.
#pragma once

#include <cstdint>

namespace hipattn::kernels {

struct Divisor {
  int value = 1;
  uint32_t multiplier = 1;
  int shift = 0;

  static constexpr Divisor of(int value) {
    int shift = 0;
    while ((int64_t{1} << shift) < value) ++shift;
    const uint64_t excess = (uint64_t{1} << shift) - static_cast<uint64_t>(value);
    return {value, static_cast<uint32_t>((excess << 32) / static_cast<uint64_t>(value) + 1), shift};
  }

  // Exact for every `number` from 0 to 2^31 - 1.
  constexpr int quotient(int number) const {
    const auto bits = static_cast<uint32_t>(number);
    return static_cast<int>((static_cast<uint32_t>(uint64_t{bits} * multiplier >> 32) + bits) >> shift);
  }
  constexpr int remainder(int number) const { return number - quotient(number) * value; }

  // Takes the fastest digit off a mixed-radix index.
  constexpr int take_from(int& index) const {
    const int digit = remainder(index);
    index = quotient(index);
    return digit;
  }
};

}  // namespace hipattn::kernels
