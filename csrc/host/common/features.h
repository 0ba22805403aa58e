// Each kernel declares the features that it supports. A planner takes only a kernel that has all those that
// the call needs, and `explain` names what the others lack.
#pragma once

#include <algorithm>
#include <array>
#include <initializer_list>
#include <string_view>

#include "hipattn/plan.h"

namespace hipattn::host {

// Its name, as in "it lacks ...". Each op lists its own in its kernels.h.
using Feature = std::string_view;
using Features = std::array<Feature, 8>;  // the rest are empty

// A kernel body, for every type and size.
struct KernelSpec {
  const char* name;  // for `explain`
  const char* header;
  const char* body;
  Features supports;

  bool has(Feature feature) const {
    return std::find(supports.begin(), supports.end(), feature) != supports.end();
  }
  KernelId id(DType dtype, KernelPath path, int size, int variant) const {
    return {header, body, dtype, path, size, variant};
  }
};

// The features that one call needs.
class Needs {
 public:
  void add_if(bool is_needed, Feature feature) {
    if (is_needed) features_.at(count_++) = feature;
  }

  bool any() const { return count_ > 0; }
  bool has(Feature feature) const {
    return std::find(features_.begin(), features_.end(), feature) != features_.end();
  }
  bool are_met_by(const KernelSpec& kernel) const { return first_unmet_by(kernel).empty(); }

  void explain(Explanation& explanation, std::initializer_list<KernelSpec> kernels) const {
    for (const KernelSpec& kernel : kernels) {
      if (!are_met_by(kernel)) explanation.unsupported.emplace_back(kernel.name, first_unmet_by(kernel));
    }
  }

 private:
  Feature first_unmet_by(const KernelSpec& kernel) const {
    for (size_t index = 0; index < count_; ++index) {
      if (!kernel.has(features_[index])) return features_[index];
    }
    return {};
  }

  Features features_;
  size_t count_ = 0;
};

}  // namespace hipattn::host
