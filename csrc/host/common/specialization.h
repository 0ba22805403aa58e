// Lets one target have specialized kernels beside the portable bodies that every GPU runs.
//
// Each op's planner declares one hook, an interface in its hook.h. The specialized code implements it, and
// registers it while the library loads. A build without that code has no hooks, and loses only speed.
#pragma once

#include <string_view>

namespace hipattn::host {

// Empty in a build without specialized kernels.
inline std::string_view specialized_target;

template <class Hook>
inline const Hook* registered_hook = nullptr;

template <class Hook>
struct Registered : Hook {
  explicit Registered(std::string_view target) noexcept {
    specialized_target = target;
    registered_hook<Hook> = this;
  }
};

// Null for a portable KernelId, and for a Device whose plans take only those.
template <class Hook, class DeviceOrKernel>
const Hook* hook_for(const DeviceOrKernel& subject) {
  return subject.is_specialized ? registered_hook<Hook> : nullptr;
}

}  // namespace hipattn::host
