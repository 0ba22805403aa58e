// What the host passes to Hopper's attention kernels beyond the portable kernels' arguments.
#pragma once

#include "hip/attention/backward_args.h"

namespace hipattn::kernels {

// Describes a tensor to the TMA, which then copies a box of it to a WgmmaTile's panel, with
// zeros for what lies outside. Its coordinates are the column, head, position and batch.
struct alignas(64) TensorMap {
  uint64_t opaque[16];
  bool exists;                  // not for layouts that the TMA can't read
  bool has_heads, has_batches;  // or else it is broadcast, and the coordinate must be 0
  bool is_transposed;  // tiles are [columns, positions], as memory is, and those two coordinates swap
};

struct HopperForwardArgs : ForwardArgs {
  TensorMap q, k, v;
};

struct HopperBackwardArgs : BackwardArgs {
  TensorMap owned[2], streamed[2];  // see backward_sides.h
};

}  // namespace hipattn::kernels
