// Describes attention's tensors to Hopper's copy engine.
#pragma once

#include "hipattn/queue.h"
#include "hipattn/tensor.h"
#include "hopper/common/tensor_map.h"

namespace hipattn::host {

// For tiles of `rows` rows, which run through `packed_heads` heads and then through the positions.
kernels::TensorMap map_for_tiles(const TensorView<4>& view, int rows, int64_t packed_heads, Queue& queue);

// For a tensor that runs along its positions, and tiles of `columns` lines.
kernels::TensorMap map_for_transposed_tiles(TensorView<4> view, int columns, Queue& queue);

}  // namespace hipattn::host
