// Chooses between an op's paths, and says why.
#pragma once

#include <vector>

#include "hipattn/plan.h"

namespace hipattn::host {

// Why an op can't take each path for one call on one device, or null where it can. Scalar always can.
struct PathObstacles {
  const char* matrix = nullptr;
  const char* rocwmma = "only indexer_scores has a rocWMMA kernel";
  bool prefers_rocwmma = false;  // `tune` found it faster than the matrix path
};

// Why the device's matrix units can't multiply this type, or null.
const char* matrix_obstacle(const Device& device, DType dtype);

// Throws DeviceError if `requested` has an obstacle. `automatic` and `portable` never do.
KernelPath choose_path(const char* op, KernelPath requested, const PathObstacles& obstacles,
                       const Device& device);

// What every op explains: why each other path was passed over, and the launches that have workgroups.
Explanation explain_plan(KernelPath requested, KernelPath chosen, const PathObstacles& obstacles,
                         int64_t workspace_bytes, const std::vector<Launch>& launches);

}  // namespace hipattn::host
