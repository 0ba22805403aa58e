#include "host/attention/inputs.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "hip/attention/forward_tiles.h"
#include "host/attention/kernels.h"
#include "host/common/xcds.h"

namespace hipattn::host {
namespace {

// The exponent can take only a positive scale, and one that keeps its products finite and normal.
bool scales_first(const AttentionInputs& inputs) {
  constexpr float kModerate = 1e20F;
  const float scale = scale_of(inputs);
  return (inputs.mask && inputs.mask->dtype != DType::boolean) || inputs.softcap > 0 || inputs.alibi_slopes ||
         scale < 1 / kModerate || scale > kModerate;
}

float cap_exponent(const AttentionInputs& inputs) {
  return inputs.softcap > 0 ? 2 * kernels::kLog2OfE * (scale_of(inputs) / inputs.softcap) : 0;
}

kernels::DropoutArgs dropout_args(const AttentionInputs& inputs) {
  if (inputs.dropout == 0) return {{}, 0, 1, 0, 0};
  constexpr double kLargestWord = std::numeric_limits<uint32_t>::max();
  return {table_view<int64_t>(inputs.dropout_seed), static_cast<uint32_t>(inputs.dropout * kLargestWord),
          inputs.dropout < 1 ? 1 / (1 - inputs.dropout) : 0,
          static_cast<uint32_t>(inputs.dropout_first_sequence * inputs.q.size[2]),
          static_cast<uint32_t>(inputs.dropout_sequence_step * inputs.q.size[2])};
}

// As with a causal mask, where tiles of queries see very different numbers of keys.
bool is_triangular(const AttentionInputs& inputs) {
  return (inputs.window_left >= 0) != (inputs.window_right >= 0);
}

int window_side(int64_t side) {
  constexpr int64_t kUnlimited = std::numeric_limits<int>::max();
  return static_cast<int>(side < 0 ? kUnlimited : std::min(side, kUnlimited));
}

}  // namespace

void compare_attention_inputs(LaunchChecker& check, const AttentionInputs& planned,
                              const AttentionInputs& inputs) {
  check.input("q", planned.q, inputs.q);
  check.input("k", planned.k, inputs.k);
  check.input("v", planned.v, inputs.v);
  check.input("mask", planned.mask, inputs.mask);
  check.input("block_mask", planned.block_mask, inputs.block_mask);
  check.input("alibi_slopes", planned.alibi_slopes, inputs.alibi_slopes);
  check.input("sinks", planned.sinks, inputs.sinks);
  check.input("dropout_seed", planned.dropout_seed, inputs.dropout_seed);
  check.input("seqlens_q", planned.seqlens_q, inputs.seqlens_q);
  check.input("seqlens_k", planned.seqlens_k, inputs.seqlens_k);
  check.input("offsets_q", planned.offsets_q, inputs.offsets_q);
  check.input("offsets_k", planned.offsets_k, inputs.offsets_k);
  check.input("cache_index", planned.cache_index, inputs.cache_index);
  check.input("left_padding", planned.left_padding, inputs.left_padding);
  check.input("block_table", planned.block_table, inputs.block_table);
  check.input("k_descale", planned.k_descale, inputs.k_descale);
  check.input("v_descale", planned.v_descale, inputs.v_descale);
  check.option("scale", scale_of(planned), scale_of(inputs));
  check.option("window_left", planned.window_left, inputs.window_left);
  check.option("window_right", planned.window_right, inputs.window_right);
  check.option("top_left", planned.top_left, inputs.top_left);
  check.option("block_rows", planned.block_rows, inputs.block_rows);
  check.option("block_keys", planned.block_keys, inputs.block_keys);
  check.option("softcap", planned.softcap, inputs.softcap);
  check.option("dropout", planned.dropout, inputs.dropout);
  check.option("dropout_first_sequence", planned.dropout_first_sequence, inputs.dropout_first_sequence);
  check.option("dropout_sequence_step", planned.dropout_sequence_step, inputs.dropout_sequence_step);
  check.option("batch_slices", planned.batch_slices, inputs.batch_slices);
  check.option("is_cache", planned.is_cache, inputs.is_cache);
  check.option("appended_keys", planned.appended_keys, inputs.appended_keys);
}

float scale_of(const AttentionInputs& inputs) {
  if (inputs.scale) return *inputs.scale;
  return static_cast<float>(1 / std::sqrt(std::max<int64_t>(inputs.q.size[3], 1)));
}

int64_t sequence_count(const AttentionInputs& inputs) {
  return inputs.offsets_q ? inputs.offsets_q->size[0] - 1 : inputs.q.size[0];
}

int64_t key_capacity(const AttentionInputs& inputs) {
  if (inputs.k.size[0] == 0) return 0;
  return inputs.k.size[1] * (inputs.block_table ? inputs.block_table->size[1] : 1);
}

int64_t group_size(const AttentionInputs& inputs) {
  return inputs.q.size[2] == 0 ? 1 : inputs.q.size[2] / inputs.k.size[2];
}

int64_t packed_rows(const AttentionParams& params) {
  return params.lse.numel() == 0 ? 0 : params.q.size[1] * group_size(params);
}

int64_t tiles_for(const AttentionInputs& inputs, int64_t rows, int tile_rows) {
  if (!inputs.offsets_q || rows == 0) return kernels::ceil_div<int64_t>(rows, tile_rows);
  return rows / tile_rows + sequence_count(inputs) + 2;  // see find_packed_tile
}

Needs needs_of(const AttentionInputs& inputs) {
  Needs needs;
  needs.add_if(inputs.mask || inputs.block_mask, kMask);
  needs.add_if(scales_first(inputs), kLogitTransforms);
  needs.add_if(inputs.softcap > kernels::kModerateSoftcap || !std::isfinite(cap_exponent(inputs)),
               kLargeSoftcap);
  needs.add_if(inputs.mask && element_bytes(inputs.mask->dtype) == 2 && inputs.mask->dtype != inputs.q.dtype,
               kMixedHalves);
  needs.add_if(inputs.dropout > 0, kDropout);
  needs.add_if(inputs.block_table.has_value(), kPagedKv);
  needs.add_if(is_fp8(inputs.k.dtype), kFp8Kv);
  return needs;
}

bool has_fine_bias(const AttentionInputs& inputs) {
  return is_finer_than_q(inputs, inputs.mask) || is_finer_than_q(inputs, inputs.alibi_slopes);
}

bool is_cache(const AttentionInputs& inputs) {
  return inputs.is_cache || inputs.cache_index || inputs.left_padding || inputs.block_table ||
         inputs.appended_keys > 0;
}

int64_t workgroup_count(const AttentionInputs& inputs, int64_t rows, int tile_rows) {
  return product_of(
      {inputs.batch_slices, inputs.q.size[0], inputs.k.size[2], tiles_for(inputs, rows, tile_rows)});
}

bool fills_tiles(const AttentionInputs& inputs, int64_t rows, int tile_rows, int64_t fewest_workgroups) {
  return workgroup_count(inputs, rows, tile_rows) >= fewest_workgroups &&
         8 * rows >= 5 * tiles_for(inputs, rows, tile_rows) * tile_rows;
}

bool has_whole_chunks(const TensorView<4>& view) {
  return has_aligned_runs(view, 3) && view.size[3] * element_bytes(view.dtype) % kernels::kChunkBytes == 0 &&
         view.stride[1] <= kernels::kMaxWholeRowStride;
}

bool has_short_last_tile(const AttentionInputs& inputs, int64_t rows, int tile_rows) {
  return !is_triangular(inputs) && !inputs.offsets_q && rows > tile_rows &&
         (rows - 1) % tile_rows < tile_rows / 4;
}

kernels::TileScheduler tile_scheduler(const AttentionInputs& inputs, int64_t heads, int64_t tiles,
                                      const Device& device, int occupancy, bool is_ordered) {
  // A scheduler rounds the heads up.
  require_count("the number of workgroups", product_of({heads, tiles}), kMaxCount / 2);
  if (heads == 0 || tiles == 0) return {};
  // A causal tile has up to twice the mean work, so a section needs a few rounds of workgroups to even out.
  return kernels::TileScheduler::of(
      heads, tiles, is_triangular(inputs) || is_ordered ? int64_t{3} * device.compute_units * occupancy : 1,
      xcd_count(device));
}

int head_size_bucket(const AttentionInputs& inputs, std::initializer_list<int> sizes) {
  const int64_t widest = std::max(inputs.q.size[3], inputs.v.size[3]);
  for (const int size : sizes) {
    if (widest <= size) return size;
  }
  return kernels::kAnyHeadSize;
}

TensorView<4> padded_like(const TensorView<4>& view, void* workspace) {
  const int64_t chunk = kernels::kChunkBytes / element_bytes(view.dtype);
  std::array<int64_t, 4> padded = view.size;
  padded[3] = kernels::ceil_div(padded[3], chunk) * chunk;
  return {workspace, view.dtype, view.size, dense_view<4>(nullptr, view.dtype, padded).stride};
}

kernels::HeadsView heads_view(const TensorView<4>& view) {
  const auto& [batch_stride, position_stride, head_stride, column_stride] = view.stride;
  kernels::Access access = kernels::Access::chunks;
  if (!has_aligned_runs(view, 3)) {
    access = position_stride < column_stride ? kernels::Access::along_columns : kernels::Access::along_rows;
  }
  return {view.data, batch_stride, position_stride, head_stride, column_stride, access, view.dtype};
}

kernels::HeadsView heads_first_view(const TensorView<4>& view) {
  TensorView<4> swapped = view;
  std::swap(swapped.size[1], swapped.size[2]);
  std::swap(swapped.stride[1], swapped.stride[2]);
  return heads_view(swapped);
}

kernels::HeadsView heads_first_view(const TensorView<3>& view) {
  return {view.data, view.stride[0], view.stride[2], view.stride[1], 0, kernels::Access::along_rows,
          view.dtype};
}

kernels::HeadsView heads_first_view(const TensorView<1>& view) {
  return {view.data, 0, 0, view.stride[0], 0, kernels::Access::along_rows, view.dtype};
}

kernels::BlockView block_view(const TensorView<4>& view, int64_t rows, int64_t keys) {
  const auto stride = [&](int dim) { return view.size[dim] > 1 ? view.stride[dim] : 0; };
  // One block covers a dimension in which all are the same.
  const auto block = [&](int dim, int64_t size) {
    return kernels::Divisor::of(static_cast<int>(stride(dim) == 0 ? kMaxCount : std::min(size, kMaxCount)));
  };
  return {static_cast<const uint8_t*>(view.data),
          stride(0),
          stride(1),
          stride(2),
          stride(3),
          block(2, rows),
          block(3, keys)};
}

void set_mask_access(const AttentionInputs& inputs, kernels::AttentionArgs& args, bool packs_heads) {
  if (!inputs.mask) return;
  const TensorView<4>& mask = *inputs.mask;
  const bool rows_mix_heads = packs_heads && group_size(inputs) > 1 && mask.stride[1] != 0;
  args.mask_has_pieces =
      (mask.dtype == DType::boolean || mask.dtype == inputs.q.dtype) && has_aligned_runs(mask, 3) &&
      mask.size[3] * element_bytes(mask.dtype) % kernels::kChunkBytes == 0 && mask.stride[2] >= 0 &&
      mask.stride[2] <= kernels::kMaxWholeRowStride && !rows_mix_heads;
}

kernels::BatchArgs batch_args(const AttentionInputs& inputs) {
  return {
      static_cast<int>(sequence_count(inputs)),
      inputs.q.size[2] == 0 ? 0 : static_cast<int>(inputs.q.size[1]),  // no heads, no queries
      static_cast<int>(key_capacity(inputs)),
      static_cast<int>(inputs.k.size[0]),
      static_cast<int>(inputs.appended_keys),
      is_cache(inputs),
      kernels::Divisor::of(inputs.block_table ? static_cast<int>(std::max<int64_t>(1, inputs.k.size[1])) : 1),
      table_view<int32_t>(inputs.seqlens_q),
      table_view<int32_t>(inputs.seqlens_k),
      table_view<int32_t>(inputs.offsets_q),
      table_view<int32_t>(inputs.offsets_k),
      table_view<int32_t>(inputs.cache_index),
      table_view<int32_t>(inputs.left_padding),
      table_view<int32_t>(inputs.block_table)};
}

kernels::AttentionArgs attention_args(const AttentionInputs& inputs) {
  kernels::AttentionArgs args{};
  args.q = heads_view(inputs.q);
  args.k = heads_view(inputs.k);
  args.v = heads_view(inputs.v);
  args.batch = batch_args(inputs);
  args.heads = static_cast<int>(inputs.q.size[2]);
  args.group = kernels::Divisor::of(static_cast<int>(group_size(inputs)));
  args.head_size = static_cast<int>(inputs.q.size[3]);
  args.value_size = static_cast<int>(inputs.v.size[3]);
  args.window_left = window_side(inputs.window_left);
  args.window_right = window_side(inputs.window_right);
  args.top_left = inputs.top_left;
  args.scale = scale_of(inputs);
  args.softcap = inputs.softcap;
  if (inputs.mask) args.mask = heads_first_view(*inputs.mask);
  args.alibi_slopes = table_view<float>(inputs.alibi_slopes);
  if (inputs.sinks) args.sinks = heads_first_view(*inputs.sinks);
  args.dropout = dropout_args(inputs);
  const auto rule_if = [](bool applies, uint32_t rule) { return applies ? rule : 0; };
  args.rules =
      rule_if(scales_first(inputs), kernels::kScalesFirst) | rule_if(inputs.softcap > 0, kernels::kSoftcap) |
      rule_if(inputs.alibi_slopes.has_value(), kernels::kAlibi) |
      rule_if(inputs.dropout > 0, kernels::kDrops) | rule_if(has_fine_bias(inputs), kernels::kFineBias);
  set_mask_access(inputs, args, /*packs_heads=*/true);
  args.k_descale = table_view<float>(inputs.k_descale);
  args.v_descale = table_view<float>(inputs.v_descale);
  args.cap_exponent = cap_exponent(inputs);
  if (inputs.block_mask)
    args.block_mask = block_view(*inputs.block_mask, inputs.block_rows, inputs.block_keys);
  return args;
}

}  // namespace hipattn::host
