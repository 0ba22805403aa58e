#include "support/compare.h"

#include <algorithm>
#include <cmath>
#include <sstream>

namespace hipattn::test {
namespace {

bool is_close(double actual, double expected, Tolerance tolerance) {
  if (std::isnan(expected)) return std::isnan(actual);
  if (std::isinf(expected)) return actual == expected;
  return std::abs(actual - expected) <= tolerance.absolute + tolerance.relative * std::abs(expected);
}

}  // namespace

std::string mismatches(const Values& actual, const Values& expected, Tolerance tolerance) {
  constexpr int kMostShown = 4;
  std::ostringstream text;
  if (actual.size() != expected.size()) {
    text << actual.size() << " values where " << expected.size() << " were expected";
    return text.str();
  }
  text.precision(9);
  int64_t misses = 0;
  for (size_t index = 0; index < actual.size(); ++index) {
    if (is_close(actual[index], expected[index], tolerance)) continue;
    if (++misses > kMostShown) continue;
    text << "[" << index << "] is " << actual[index] << ", not " << expected[index] << "; ";
  }
  if (misses > 0) text << misses << " of " << actual.size() << " values miss";
  return text.str();
}

double largest_magnitude(const Values& values) {
  double largest = 0;
  for (const double value : values) {
    if (std::isfinite(value)) largest = std::max(largest, std::abs(value));
  }
  return largest;
}

}  // namespace hipattn::test
