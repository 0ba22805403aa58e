#include "hip/attention/mask_map.h"
#include "hip/attention/tile_order.h"
#include "hip/runtime/kernel_set.h"

namespace hipattn::kernels {
const KernelSet<AttentionMaskMap, DType::f32, KernelPath::scalar, Ints<0>> mask_map("AttentionMaskMap");
const KernelSet<AttentionTileOrder, DType::f32, KernelPath::scalar, Ints<0>> tile_order("AttentionTileOrder");
}  // namespace hipattn::kernels
