// Autocast for the ops that read or write a cache.
#pragma once

#include <vector>

#include "torch/common/dispatch.h"

namespace hipattn::ops {

// A converted cache would be a copy, and lose what is appended. So the named arguments take the cache's type,
// or beside an fp8 cache that of autocast.
inline AutocastRule cast_to_cache(const char* cache, const std::vector<const char*>& names) {
  return [cache, names](const BoxedCall& call, c10::DeviceType device) {
    const auto type_of = [](const c10::IValue& value) {
      return value.isTensor() ? value.toTensor().scalar_type() : at::ScalarType::Undefined;
    };
    const auto is_castable = [](at::ScalarType type) {
      return type == at::kHalf || type == at::kBFloat16 || type == at::kFloat;
    };
    const at::ScalarType stored = type_of(call.argument(cache));
    const at::ScalarType type = c10::isFloat8Type(stored) ? at::autocast::get_autocast_dtype(device) : stored;
    for (const char* name : names) {
      c10::IValue& value = call.argument(name);
      if (is_castable(type) && is_castable(type_of(value))) value = value.toTensor().to(type);
    }
  };
}

}  // namespace hipattn::ops
