#include "hopper/attention/tensor_maps.h"

#include <utility>

#include "host/common/checks.h"

namespace hipattn::host {

kernels::TensorMap map_for_tiles(const TensorView<4>& view, int rows, int64_t packed_heads) {
  kernels::TensorMap map{};
  const auto& [batches, positions, heads, columns] = view.size;
  const auto repeats = [&](int dim) { return view.size[dim] > 1 && view.stride[dim] == 0; };
  if (view.numel() == 0 || !has_aligned_runs(view, 3) || rows % packed_heads != 0 || repeats(1) ||
      (repeats(2) && packed_heads > 1)) {
    return map;
  }
  map.has_heads = !repeats(2);
  map.has_batches = !repeats(0);
  const auto bytes = [&](int dim) {
    return view.size[dim] == 1 || repeats(dim) ? kernels::kChunkBytes
                                               : view.stride[dim] * element_bytes(view.dtype);
  };
  constexpr int64_t kPanelColumns = 64;
  map.exists =
      encode_tensor_map({view.data,
                         {columns, map.has_heads ? heads : 1, positions, map.has_batches ? batches : 1},
                         {bytes(2), bytes(1), bytes(0)},
                         {kPanelColumns, packed_heads, rows / packed_heads, 1}},
                        map.opaque);
  return map;
}

kernels::TensorMap map_for_transposed_tiles(TensorView<4> view, int columns) {
  std::swap(view.size[1], view.size[3]);
  std::swap(view.stride[1], view.stride[3]);
  kernels::TensorMap map = map_for_tiles(view, columns, 1);
  map.is_transposed = true;
  return map;
}

}  // namespace hipattn::host
