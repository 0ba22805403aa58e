// How Hopper's indexer deals its work to blocks that stay.
#pragma once

#include "hipattn/indexer.h"
#include "hopper/indexer/tiles.h"

namespace hipattn::host {

struct HopperDivision {
  Launch launch;
  int token_groups;  // of a batch
  int tile_keys, key_splits;
};

// For a window of `batches` and `tokens`. Neither those nor the keys may be 0.
HopperDivision divide_for_hopper(const KernelId& kernel, const IndexerInputs& inputs, int64_t batches,
                                 int64_t tokens, const Device& device);

// `common` has the window's tokens and output.
void launch_on_hopper(const KernelId& kernel, const IndexerInputs& inputs, int64_t batches,
                      const kernels::IndexerScoresArgs& common, Queue& queue);

}  // namespace hipattn::host
