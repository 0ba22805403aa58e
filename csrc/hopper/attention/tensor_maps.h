// Describes attention's tensors to the tensor memory accelerator (TMA).
#pragma once

#include "hipattn/tensor.h"
#include "hopper/attention/args.h"

namespace hipattn::host {

// A tensor of 16-bit elements, and the box of it that one copy takes. The first dimension is contiguous.
struct TensorBoxes {
  void* data;
  std::array<int64_t, 4> size;
  std::array<int64_t, 3> stride_bytes;
  std::array<int64_t, 4> box;
};

// Writes the 128 bytes of a CUtensorMap. Returns false if the TMA can't copy these boxes.
bool encode_tensor_map(const TensorBoxes& boxes, void* map);

// For tiles of `rows` rows, which run through `packed_heads` heads and then through the positions.
kernels::TensorMap map_for_tiles(const TensorView<4>& view, int rows, int64_t packed_heads);

// For a tensor that runs along its positions, and tiles of `columns` lines.
kernels::TensorMap map_for_transposed_tiles(TensorView<4> view, int columns);

}  // namespace hipattn::host
