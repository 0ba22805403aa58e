// Each kernel declares the features that it supports. A planner takes only a kernel that has all those that
// the call needs, and `explain` names what the others lack.
#pragma once

#include <array>
#include <initializer_list>

#include "hipattn/plan.h"

namespace hipattn::host {

// Each op numbers its own features, from 0 to 31, in its kernels.h.
struct Feature {
  int number;
  const char* name;  // as in "it lacks ..."
};

class Features {
 public:
  constexpr Features(std::initializer_list<Feature> features = {}) {
    for (const Feature& feature : features) bits_ |= 1U << feature.number;
  }
  constexpr bool has(const Feature& feature) const { return (bits_ >> feature.number & 1U) != 0; }

 private:
  uint32_t bits_ = 0;
};

// A kernel body, for every type and size.
struct KernelSpec {
  const char* name;  // for `explain`
  const char* header;
  const char* body;
  Features supports;

  KernelId id(DType dtype, KernelPath path, int size, int variant) const {
    return {header, body, dtype, path, size, variant};
  }
};

// The features that one call needs.
class Needs {
 public:
  void add_if(bool is_needed, const Feature& feature) {
    if (is_needed) features_.at(count_++) = feature;
  }

  // The first that `supported` lacks, or null.
  const char* unmet_by(Features supported) const {
    for (size_t index = 0; index < count_; ++index) {
      if (!supported.has(features_[index])) return features_[index].name;
    }
    return nullptr;
  }
  bool are_met_by(const KernelSpec& kernel) const { return unmet_by(kernel.supports) == nullptr; }

  void explain(Explanation& explanation, std::initializer_list<KernelSpec> kernels) const {
    for (const KernelSpec& kernel : kernels) {
      if (const char* feature = unmet_by(kernel.supports))
        explanation.unsupported.emplace_back(kernel.name, feature);
    }
  }

 private:
  std::array<Feature, 32> features_;
  size_t count_ = 0;
};

}  // namespace hipattn::host
