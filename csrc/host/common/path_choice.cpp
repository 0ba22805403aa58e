#include "host/common/path_choice.h"

#include "host/common/checks.h"

namespace hipattn::host {
namespace {

const char* obstacle_to(KernelPath path, const PathObstacles& obstacles) {
  if (path == KernelPath::matrix) return obstacles.matrix;
  return path == KernelPath::rocwmma ? obstacles.rocwmma : nullptr;
}

}  // namespace

const char* matrix_obstacle(const Device& device, DType dtype) {
  if (has_matrix_product(device.family, dtype)) return nullptr;
  return has_matrix_product(device.family, DType::f16)
             ? "this target's matrix units take fp16 and bf16, and fp32 inputs keep fp32 accuracy"
             : "hipattn uses no matrix units on this target";
}

KernelPath choose_path(const char* op, KernelPath requested, const PathObstacles& obstacles,
                       const Device& device) {
  if (requested == KernelPath::automatic && obstacles.prefers_rocwmma && obstacles.rocwmma == nullptr) {
    return KernelPath::rocwmma;
  }
  if (requested == KernelPath::automatic || requested == KernelPath::portable) {
    return obstacles.matrix == nullptr ? KernelPath::matrix : KernelPath::scalar;
  }
  if (const char* obstacle = obstacle_to(requested, obstacles)) {
    throw DeviceError(join(op, " can't take the forced path \"", name_of(requested), "\" on ", device.target,
                           ": ", obstacle));
  }
  return requested;
}

Explanation explain_plan(KernelPath requested, KernelPath chosen, const PathObstacles& obstacles,
                         int64_t workspace_bytes, const std::vector<Launch>& launches) {
  Explanation explanation{.path = chosen, .workspace_bytes = workspace_bytes};
  for (const Launch& launch : launches) {
    if (launch.workgroups > 0) explanation.launches.push_back(launch);
  }
  auto& reasons = explanation.passed_over;
  for (const KernelPath path : {KernelPath::matrix, KernelPath::scalar, KernelPath::rocwmma}) {
    if (path == chosen) continue;
    if (const char* obstacle = obstacle_to(path, obstacles)) {
      reasons.emplace_back(path, obstacle);
    } else if (requested != KernelPath::automatic) {
      reasons.emplace_back(path, join("the path \"", name_of(requested), "\" is forced"));
    } else if (path == KernelPath::matrix) {
      reasons.emplace_back(path, "tuning found rocWMMA faster on this device");
    } else {
      reasons.emplace_back(path, path == KernelPath::rocwmma ? "it runs only when forced, or chosen by tuning"
                                                             : "the matrix units can take this call");
    }
  }
  return explanation;
}

}  // namespace hipattn::host
