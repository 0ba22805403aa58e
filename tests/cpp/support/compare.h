// Compares a kernel's results with a reference.
#pragma once

#include <string>

#include "support/values.h"

namespace hipattn::test {

// A value passes within absolute + relative * |expected|. The default is exact.
struct Tolerance {
  double absolute = 0;
  double relative = 0;
};

// Describes the values that miss, or is empty if none does. An infinity or a NaN matches only itself.
std::string mismatches(const Values& actual, const Values& expected, Tolerance tolerance = {});

// The largest finite magnitude, for a tolerance that scales with the result.
double largest_magnitude(const Values& values);

}  // namespace hipattn::test

// CHECK_CLOSE(actual, expected), or CHECK_CLOSE(actual, expected, {absolute, relative}).
#define CHECK_CLOSE(...) CHECK(::hipattn::test::mismatches(__VA_ARGS__) == std::string())
