// Matches a device against the targets that a build holds code for.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace hipattn::host {

// "gfx942;gfx90a:xnack-" or "sm_80+PTX;sm_90".
std::vector<std::string> split_targets(std::string_view list);

// Whether code for one of `targets` runs on the device, whose name may carry feature suffixes.
bool runs_on(const std::vector<std::string>& targets, std::string_view device);

// Throws DeviceError, saying how to rebuild, unless it does.
void require_code_for(const std::vector<std::string>& targets, std::string_view device);

}  // namespace hipattn::host
