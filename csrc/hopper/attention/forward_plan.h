// The parts of attention's forward plan that are Hopper's own.
#pragma once

#include "hip/attention/args.h"
#include "hip/attention/forward_tiles.h"
#include "hipattn/attention.h"

namespace hipattn::host {

// None where the main kernels must take the call. `rows` are one key head's.
std::optional<KernelId> hopper_forward_kernel(const AttentionParams& params, const Device& device,
                                              KernelPath path, int64_t rows);

bool is_hopper_forward(const KernelId& kernel);

// These three take only such kernels.
kernels::ForwardTiles tiles_of_hopper_forward(const KernelId& kernel);
Launch hopper_forward_launch(const KernelId& kernel, int64_t tiles, const Device& device);
void enqueue_hopper_forward(const AttentionParams& params, const Launch& launch,
                            const kernels::ForwardArgs& args, Queue& queue);

}  // namespace hipattn::host
