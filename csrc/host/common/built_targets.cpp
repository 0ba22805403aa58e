#include "host/common/built_targets.h"

#include <algorithm>

#include "hipattn/error.h"
#include "host/common/checks.h"

namespace hipattn::host {
namespace {

std::vector<std::string> split(std::string_view text, char separator) {
  std::vector<std::string> parts;
  std::istringstream stream{std::string(text)};
  for (std::string part; std::getline(stream, part, separator);) parts.push_back(part);
  return parts;
}

bool is_nvidia(std::string_view target) { return target.substr(0, 3) == "sm_"; }
int capability(std::string_view target) { return std::stoi(std::string(target.substr(3))); }

// Machine code runs on later minor versions, and PTX on every later version.
bool nvidia_code_runs(std::string_view built, std::string_view device) {
  const bool has_ptx = built.find("+PTX") != std::string_view::npos;
  return capability(built) <= capability(device) &&
         (has_ptx || capability(built) / 10 == capability(device) / 10);
}

// A feature that the build leaves unset suits either setting.
bool amd_code_runs(std::string_view built, std::string_view device) {
  const std::vector<std::string> needed = split(built, ':');
  const std::vector<std::string> offered = split(device, ':');
  return std::all_of(needed.begin(), needed.end(), [&](const std::string& part) {
    return std::find(offered.begin(), offered.end(), part) != offered.end();
  });
}

std::string rebuild_setting(const std::vector<std::string>& targets, std::string_view device) {
  if (is_nvidia(device)) {
    return join("TORCH_CUDA_ARCH_LIST=\"", capability(device) / 10, ".", capability(device) % 10, "\"");
  }
  const std::string_view name = device.substr(0, device.find(':'));
  std::string list;
  for (const std::string& target : targets) {
    if (target.substr(0, target.find(':')) != name) list += target + ";";
  }
  return join("PYTORCH_ROCM_ARCH=\"", list, name, "\"");
}

}  // namespace

std::vector<std::string> split_targets(std::string_view list) { return split(list, ';'); }

bool runs_on(const std::vector<std::string>& targets, std::string_view device) {
  return std::any_of(targets.begin(), targets.end(), [&](const std::string& built) {
    return is_nvidia(built) && is_nvidia(device) ? nvidia_code_runs(built, device)
                                                 : amd_code_runs(built, device);
  });
}

void require_code_for(const std::vector<std::string>& targets, std::string_view device) {
  if (runs_on(targets, device)) return;
  constexpr int kOldestNvidia = 80;
  if (is_nvidia(device) && capability(device) < kOldestNvidia) {
    throw DeviceError(join("this GPU is ", device, ", but hipattn needs sm_80 or newer"));
  }
  std::string built;
  for (const std::string& target : targets) built += (built.empty() ? "" : ", ") + target;
  throw DeviceError(join("this GPU is ", device, ", but hipattn was built for ", built,
                         ". Reinstall it with ", rebuild_setting(targets, device)));
}

}  // namespace hipattn::host
