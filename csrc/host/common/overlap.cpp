#include "host/common/overlap.h"

#include <algorithm>

#include "host/common/checks.h"

namespace hipattn::host {
namespace {

// Two elements meet if some steps along their dimensions add up to the distance between their tensors.
class StepSearch {
 public:
  // Allows from `fewest` to `most` steps of `bytes`, which is not negative.
  void allow(int64_t bytes, int64_t fewest, int64_t most) {
    if (bytes == 0 || (fewest == 0 && most == 0)) return;
    least_ += bytes * fewest;
    greatest_ += bytes * most;
    // Kept in falling order, with equal steps merged.
    Steps* const end = steps_.data() + count_;
    Steps* const place =
        std::find_if(steps_.data(), end, [&](const Steps& each) { return each.bytes <= bytes; });
    if (place == end || place->bytes != bytes) {
      std::move_backward(place, end, end + 1);
      *place = {bytes, 0, 0};
      ++count_;
    }
    place->fewest += fewest;
    place->most += most;
  }

  // Whether they can add up to anything from `low` to `high`.
  bool can_sum_to(int64_t low, int64_t high) { return can_sum_to(0, low, high, least_, greatest_); }

 private:
  struct Steps {
    int64_t bytes, fewest, most;
  };

  // The steps from `index` on add up to between `least` and `greatest`. Where strides nest, as those of
  // slices and permutations do, that leaves one or two counts to try for each.
  // NOLINTNEXTLINE(misc-no-recursion): once for each dimension at most
  bool can_sum_to(size_t index, int64_t low, int64_t high, int64_t least, int64_t greatest) {
    if (high < least || low > greatest) return false;
    if (index == count_) return true;
    const auto [bytes, fewest, most] = steps_[index];
    least -= bytes * fewest;
    greatest -= bytes * most;
    const int64_t last = std::min(most, (high - least) / bytes);
    for (int64_t count = std::max(fewest, (low - greatest) / bytes); count <= last; ++count) {
      if (--tries_left_ < 0 ||
          can_sum_to(index + 1, low - count * bytes, high - count * bytes, least, greatest))
        return true;
    }
    return false;
  }

  std::array<Steps, size_t{2} * Footprint::kMaxRank> steps_{};
  size_t count_ = 0;
  int64_t least_ = 0, greatest_ = 0;
  int tries_left_ = 1 << 20;  // the problem is NP-hard, so strides too tangled to tell count as an overlap
};

bool overlap(const Footprint& first, const Footprint& second) {
  if (first.element_bytes == 0 || second.element_bytes == 0) return false;
  StepSearch search;
  for (int dim = 0; dim < Footprint::kMaxRank; ++dim) {
    search.allow(first.stride[dim] * first.element_bytes, 0, first.size[dim] - 1);
    search.allow(second.stride[dim] * second.element_bytes, 1 - second.size[dim], 0);
  }
  const int64_t distance = second.address - first.address;
  return search.can_sum_to(distance - first.element_bytes + 1, distance + second.element_bytes - 1);
}

bool overlaps_itself(const Footprint& tensor) {
  if (tensor.element_bytes == 0) return false;
  // `leading` is the first dimension in which two elements differ.
  for (int leading = 0; leading < Footprint::kMaxRank; ++leading) {
    if (tensor.size[leading] == 1) continue;
    StepSearch search;
    search.allow(tensor.stride[leading], 1, tensor.size[leading] - 1);
    for (int dim = leading + 1; dim < Footprint::kMaxRank; ++dim)
      search.allow(tensor.stride[dim], 1 - tensor.size[dim], tensor.size[dim] - 1);
    if (search.can_sum_to(0, 0)) return true;
  }
  return false;
}

}  // namespace

void require_own_memory(const std::vector<Footprint>& written, const std::vector<Footprint>& read) {
  for (auto tensor = written.begin(); tensor != written.end(); ++tensor) {
    require(!overlaps_itself(*tensor), tensor->name,
            " is written, so its elements can't share memory, but it has the shape ", tensor->size,
            " and the strides ", tensor->stride);
    for (auto other = written.begin(); other != tensor; ++other) {
      require(!overlap(*other, *tensor), other->name, " and ", tensor->name,
              " are written, so they can't be the same memory, in whole or in part");
    }
    for (const Footprint& other : read) {
      require(!overlap(*tensor, other), other.name, " shares memory with ", tensor->name,
              ", which is written. Pass a copy of ", other.name, ".");
    }
  }
}

}  // namespace hipattn::host
