#include "hipattn/device.h"

#include "hipattn/plan.h"
#include "hipattn/tensor.h"
#include "host/common/known_targets.h"

namespace hipattn {
namespace {

Family family_of(std::string_view target) {
  if (target.substr(0, 3) == "sm_") return Family::nvidia;
  for (const host::KnownTarget& known : host::kKnownTargets) {
    if (known.name == target) return known.family;
  }
  // Wavefronts have 64 lanes up to gfx9, whose names have three digits. The runtime's warpSize may be another
  // size than code is compiled for: on Windows it follows GPU_ENABLE_WAVE32_MODE.
  return target.size() == std::string_view("gfx908").size() ? Family::scalar64 : Family::scalar32;
}

}  // namespace

Device describe_device(std::string_view name, int compute_units) {
  Device device;
  device.target = name.substr(0, name.find(':'));
  device.family = family_of(device.target);
  device.compute_units = compute_units;
  return device;
}

const char* name_of(Family family) {
  constexpr const char* kNames[] = {"cdna2", "cdna3",    "cdna4",    "rdna3",
                                    "rdna4", "scalar32", "scalar64", "nvidia"};
  return kNames[static_cast<int>(family)];
}

const char* name_of(KernelPath path) {
  constexpr const char* kNames[] = {"auto", "matrix", "scalar", "rocwmma", "portable"};
  return kNames[static_cast<int>(path)];
}

const char* name_of(DType dtype) {
  constexpr const char* kNames[] = {"f16", "bf16", "f32", "boolean", "i32", "i64", "e4m3fn", "e4m3fnuz"};
  return kNames[static_cast<int>(dtype)];
}

std::string name_of(const KernelId& kernel) {
  return std::string(kernel.body) + "<" + name_of(kernel.dtype) + ", " + name_of(kernel.path) + ", " +
         std::to_string(kernel.size) + ", " + std::to_string(kernel.variant) + ">";
}

}  // namespace hipattn
