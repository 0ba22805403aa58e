// Tests hold every value as a double, and convert at the device's edge.
#pragma once

#include <cstdint>
#include <vector>

#include "hipattn/types.h"

namespace hipattn::test {

using Values = std::vector<double>;

// The element's bits, in the low end. Floats round to the nearest, ties to even.
uint64_t encode(DType dtype, double value);
double decode(DType dtype, uint64_t bits);

inline double round_to(DType dtype, double value) { return decode(dtype, encode(dtype, value)); }

// The distance from 1 to the next value of a float type.
double epsilon(DType dtype);

// Normal values with a deviation of `scale`, each exact in `dtype`. Booleans are true half of the time.
Values random_values(DType dtype, int64_t count, uint64_t seed, double scale = 1);

}  // namespace hipattn::test
