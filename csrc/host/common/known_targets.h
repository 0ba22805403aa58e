// The table of targets, as host code reads it.
#pragma once

#include <string_view>

#include "hipattn/targets.h"
#include "hipattn/types.h"

namespace hipattn::host {

struct KnownTarget {
  std::string_view name;
  Family family;
  int emulated_compute_units;  // 0 if it is not emulated
};

#define HIPATTN_KNOWN_TARGET(name, family, vgprs, compute_units) {#name, Family::family, compute_units},
inline constexpr KnownTarget kKnownTargets[] = {HIPATTN_FOR_EACH_TARGET(HIPATTN_KNOWN_TARGET)};
#undef HIPATTN_KNOWN_TARGET

}  // namespace hipattn::host
