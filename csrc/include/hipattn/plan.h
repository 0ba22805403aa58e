// What the plans of all ops have in common.
//
// A plan serves any number of launches with its target, types, shapes and options. A launch with others
// throws InvalidArgument.
#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "hipattn/device.h"
#include "hipattn/error.h"
#include "hipattn/types.h"

namespace hipattn {

// Names the kernel `hipattn::kernels::body<dtype, path, size, variant>`, which `header` defines. Its fields
// are internal.
struct KernelId {
  const char* header = "";  // relative to csrc
  const char* body = "";
  DType dtype = DType::f32;
  KernelPath path = KernelPath::scalar;
  int size = 0;  // each body says what `size` and `variant` mean to it
  int variant = 0;
  bool is_specialized = false;  // see host/common/specialization.h
};

// For example "AttentionForward<bf16, matrix, 128, 0>".
std::string name_of(const KernelId& kernel);

// Grids have one dimension, of fewer than 2^31 workgroups. A queue slices one that its device can't take
// whole.
struct Launch {
  KernelId kernel;
  int64_t workgroups = 0;
  int threads = 0;
  int lds_bytes = 0;
  bool starts_early = false;  // it may overlap the launch before it, and waits for that by itself
};

// A plan in words, which may change with any release.
struct Explanation {
  KernelPath path = KernelPath::scalar;
  std::vector<Launch> launches;  // none for an empty call
  std::vector<std::pair<std::string, int64_t>> tiles;
  int64_t workspace_bytes = 0;
  std::vector<std::pair<KernelPath, std::string>> passed_over;  // each other path, with the reason
  std::vector<std::pair<std::string, std::string>>
      unsupported;  // other kernels, with a feature that each lacks
};

namespace detail {

// What a plan was made for. The tensors' addresses are never used.
template <class Params>
struct PlanBasis {
  Device device;
  Params params;
};

}  // namespace detail

}  // namespace hipattn
