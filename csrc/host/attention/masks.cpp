#include "host/attention/masks.h"

#include "host/attention/inputs.h"
#include "host/common/checks.h"

namespace hipattn::host {
namespace {

using kernels::ceil_div;
using kernels::Divisor;
using kernels::kMapBlock;

enum Dimension : uint8_t { kBatch, kHead, kRow, kKey };

bool varies(const std::optional<TensorView<4>>& mask, int dim) {
  return mask && mask->size[dim] > 1 && mask->stride[dim] != 0;
}
bool either_varies(const AttentionInputs& inputs, int dim) {
  return varies(inputs.mask, dim) || varies(inputs.block_mask, dim);
}

// The mask without what it is broadcast to.
std::array<int64_t, 4> stored_size(const AttentionInputs& inputs) {
  std::array<int64_t, 4> size{1, 1, 1, 1};
  for (const int dim : {kBatch, kHead, kRow, kKey}) {
    if (varies(inputs.mask, dim)) size[dim] = inputs.mask.value().size[dim];
  }
  return size;
}

TensorView<4> map_view(const AttentionInputs& inputs, void* workspace) {
  std::array<int64_t, 4> size = stored_size(inputs);
  for (const int dim : {kRow, kKey}) size[dim] = ceil_div<int64_t>(size[dim], kMapBlock);
  return dense_view<4>(workspace, DType::boolean, size);
}

int blocks_in_workgroup(const Device& device) { return kernels::kMapThreads / wave_size(device.family); }

int64_t whole_chunks(int64_t bytes) {
  return ceil_div<int64_t>(bytes, kernels::kChunkBytes) * kernels::kChunkBytes;
}

int64_t ordered_heads(const AttentionInputs& inputs) {
  return either_varies(inputs, kHead) ? inputs.k.size[2] : 1;
}

}  // namespace

Launch mask_map_launch(const AttentionInputs& inputs, const Device& device) {
  if (!inputs.mask) return {};
  // A launch takes about as long as a few steps of a main loop. Most additive masks are biases, which hide
  // nothing.
  const int64_t fewest_steps = inputs.mask->dtype == DType::boolean ? 8 : 32;
  const int64_t key_blocks = ceil_div<int64_t>(key_capacity(inputs), kMapBlock);
  const int64_t steps =
      product_of({workgroup_count(inputs, inputs.q.size[1] * group_size(inputs), kMapBlock), key_blocks});
  const int64_t blocks = map_view(inputs, nullptr).numel();
  if (key_blocks < 2 || steps < fewest_steps * device.compute_units || blocks > kMaxCount) return {};
  return {{"hip/attention/mask_map.h", "AttentionMaskMap"},
          ceil_div<int64_t>(blocks, blocks_in_workgroup(device)),
          kernels::kMapThreads};
}

int64_t mask_map_bytes(const Launch& launch, const Device& device) {
  return whole_chunks(launch.workgroups * blocks_in_workgroup(device));
}

void enqueue_mask_map(const AttentionInputs& inputs, Launch launch, void* workspace,
                      kernels::AttentionArgs& args, Queue& queue) {
  if (launch.workgroups == 0) return;
  const TensorView<4> map = map_view(inputs, workspace);
  const int64_t workgroups = ceil_div<int64_t>(map.numel(), blocks_in_workgroup(queue.device()));
  if (workgroups > launch.workgroups) return;
  launch.workgroups = workgroups;

  const std::array<int64_t, 4> stored = stored_size(inputs);
  const int64_t rows = product_of({inputs.q.size[0], inputs.q.size[1], inputs.q.size[2]});
  const auto divisor = [&](int dim) { return Divisor::of(static_cast<int>(map.size[dim])); };
  const kernels::MaskMapArgs map_args{
      args.mask,
      static_cast<int>(stored[kRow]),
      static_cast<int>(stored[kKey]),
      static_cast<uint8_t*>(workspace),
      static_cast<int>(map.numel()),
      divisor(kKey),
      divisor(kRow),
      divisor(kHead),
      args.mask.access == kernels::Access::chunks &&
          stored[kKey] * element_bytes(args.mask.dtype) % kernels::kChunkBytes == 0,
      !args.mask_has_pieces || rows < 4 * stored[kBatch] * stored[kHead] * stored[kRow]};
  queue.launch(launch, &map_args);
  args.mask_map = block_view(map, kMapBlock, kMapBlock);
}

Launch tile_order_launch(const AttentionInputs& inputs, const Device& device, const OwnedTiles& tiles) {
  const bool has_map = mask_map_launch(inputs, device).workgroups > 0;
  const bool is_uneven = (has_map && varies(inputs.mask, kRow) && varies(inputs.mask, kKey)) ||
                         varies(inputs.block_mask, tiles.owns_keys ? kKey : kRow);
  // A tile that streams less ends soon, however late it starts.
  constexpr int64_t kShortest = 1024;
  const int64_t streamed = tiles.owns_keys ? inputs.q.size[1] * group_size(inputs) : key_capacity(inputs);
  const int64_t workgroups = inputs.q.size[0] * inputs.k.size[2] * tiles.count;
  if (!is_uneven || inputs.q.size[2] == 0 || streamed <= kShortest || tiles.count < 2 ||
      tiles.count > kernels::kMostOrderedTiles || workgroups <= device.compute_units) {
    return {};
  }
  return {{"hip/attention/tile_order.h", "AttentionTileOrder"},
          (either_varies(inputs, kBatch) ? inputs.q.size[0] : 1) * ordered_heads(inputs),
          kernels::kOrderThreads,
          kernels::kMostOrderedTiles * element_bytes(DType::i32)};
}

int64_t tile_order_bytes(const Launch& launch, const OwnedTiles& tiles) {
  return whole_chunks(launch.workgroups * tiles.count * element_bytes(DType::i32));
}

kernels::TileOrder enqueue_tile_order(const AttentionInputs& planned, const Launch& launch,
                                      const OwnedTiles& tiles, const kernels::AttentionArgs& args,
                                      void* workspace, Queue& queue) {
  if (launch.workgroups == 0 || (args.mask_map.data == nullptr && args.block_mask.data == nullptr)) return {};
  const auto heads = static_cast<int>(ordered_heads(planned)), count = static_cast<int>(tiles.count);
  const kernels::TileOrderArgs order_args{
      args, static_cast<int32_t*>(workspace), Divisor::of(heads), count, tiles.rows, tiles.owns_keys};
  queue.launch(launch, &order_args);
  return {order_args.order, launch.workgroups > heads ? heads * count : 0, heads > 1 ? count : 0};
}

bool unpacks_heads(const AttentionInputs& inputs, int tile_rows) {
  return group_size(inputs) > 1 && either_varies(inputs, kHead) &&
         fills_tiles(inputs, inputs.q.size[1], tile_rows, 0);
}

void unpack_heads(const AttentionInputs& inputs, kernels::AttentionArgs& args) {
  args.unpacked_heads = args.group;
  args.group = Divisor::of(1);
  set_mask_access(inputs, args, /*packs_heads=*/false);
}

}  // namespace hipattn::host
