#include "host/attention/inputs.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "hip/attention/forward_tiles.h"
#include "hopper/attention/tiles.h"
#include "host/common/limits.h"
#include "host/common/xcds.h"

namespace hipattn::host {
namespace {

void check_heads(const AttentionInputs& inputs) {
  const auto& [batch, queries, heads, head_size] = inputs.q.size;
  const auto& [key_batch, keys, key_heads, key_size] = inputs.k.size;
  const int64_t value_size = inputs.v.size[3];
  require(is_float(inputs.q.dtype), "q must be f16, bf16 or f32, but is ", inputs.q.dtype);
  const bool is_indexed = inputs.cache_index || inputs.block_table;
  require_tensor("k", inputs.k, inputs.q.dtype, {is_indexed ? key_batch : batch, keys, key_heads, head_size});
  require_tensor("v", inputs.v, inputs.q.dtype, {key_batch, keys, key_heads, value_size});
  require(heads == 0 || (key_heads > 0 && heads % key_heads == 0), "the ", key_heads,
          " heads of k must divide the ", heads, " heads of q");
  require(std::max(key_size, value_size) <= kMaxAttentionHeadSize, "head sizes must be at most ",
          kMaxAttentionHeadSize, ", but q has ", key_size, " and v has ", value_size);
  check_attention_sizes({sequence_count(inputs), queries, heads, key_batch, keys, key_heads,
                         inputs.block_table ? inputs.block_table->size[1] : 1});
}

void check_batch(const AttentionInputs& inputs) {
  const int64_t batch = inputs.q.size[0];
  const std::pair<const char*, const std::optional<TensorView<1>>*> lists[] = {
      {"seqlens_q", &inputs.seqlens_q},
      {"seqlens_k", &inputs.seqlens_k},
      {"cache_index", &inputs.cache_index},
      {"left_padding", &inputs.left_padding}};
  for (const auto& [name, list] : lists) {
    if (!*list) continue;
    require_tensor(name, **list, DType::i32, {batch});
    require(!inputs.offsets_q, name, " can't be used with packed sequences");
  }
  require(inputs.offsets_q.has_value() == inputs.offsets_k.has_value(),
          "offsets_q and offsets_k go together");
  if (inputs.offsets_q) {
    require(batch == 1, "packed sequences need a batch size of 1, but q has ", batch);
    require(inputs.offsets_q->size[0] > 0, "offsets_q must have one more entry than there are sequences");
    require_tensor("offsets_q", *inputs.offsets_q, DType::i32, inputs.offsets_q->size);
    require_tensor("offsets_k", *inputs.offsets_k, DType::i32, inputs.offsets_q->size);
    require(!inputs.mask, "packed sequences take no mask");
  }
  if (inputs.block_table) {
    require_tensor("block_table", *inputs.block_table, DType::i32,
                   {sequence_count(inputs), inputs.block_table->size[1]});
    require(!inputs.cache_index, "block_table and cache_index can't be used together");
  }
  require(inputs.appended_keys == 0 || (inputs.appended_keys > 0 && inputs.seqlens_k),
          "appended_keys must be 0, or positive and with seqlens_k, but is ", inputs.appended_keys);
  require_count("appended_keys", inputs.appended_keys);
  require(inputs.batch_slices > 0, "batch_slices must be positive, but is ", inputs.batch_slices);
}

void check_options(const AttentionInputs& inputs) {
  const int64_t heads = inputs.q.size[2];
  const float scale = scale_of(inputs);
  require(std::isfinite(scale), "scale must be finite, but is ", scale);
  check_softcap(inputs.softcap, scale);
  require(inputs.dropout >= 0 && inputs.dropout <= 1, "dropout must be from 0 to 1, but is ", inputs.dropout);
  if (inputs.dropout > 0) {
    require(inputs.dropout_seed.has_value(), "dropout needs dropout_seed");
    require_tensor("dropout_seed", *inputs.dropout_seed, DType::i64, {2});
  }
  if (const auto& mask = inputs.mask) {
    require(mask->dtype == DType::boolean || is_float(mask->dtype),
            "mask must be boolean, f16, bf16 or f32, but is ", mask->dtype);
    require_tensor("mask", *mask, mask->dtype, {inputs.q.size[0], heads, inputs.q.size[1], inputs.k.size[1]});
    require(!inputs.block_table && !inputs.left_padding,
            "a mask can't be used with block_table or left_padding");
  }
  if (inputs.alibi_slopes) {
    require_tensor("alibi_slopes", *inputs.alibi_slopes, DType::f32, {sequence_count(inputs), heads});
  }
  if (const auto& sinks = inputs.sinks) {
    require(is_float(sinks->dtype), "sinks must be f16, bf16 or f32, but is ", sinks->dtype);
    require_tensor("sinks", *sinks, sinks->dtype, {heads});
  }
}

// The exponent can take only a positive scale, and one that keeps its products finite and normal.
bool scales_first(const AttentionInputs& inputs) {
  constexpr float kModerate = 1e20F;
  const float scale = scale_of(inputs);
  return (inputs.mask && inputs.mask->dtype != DType::boolean) || inputs.softcap > 0 || inputs.alibi_slopes ||
         scale < 1 / kModerate || scale > kModerate;
}

bool has_whole_chunks(const TensorView<4>& view) {
  return has_aligned_runs(view, 3) && view.size[3] * element_bytes(view.dtype) % kernels::kChunkBytes == 0 &&
         view.stride[1] >= 0 && view.stride[1] <= kernels::kMaxWholeRowStride;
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

kernels::DropoutArgs dropout_args(const AttentionInputs& inputs) {
  if (inputs.dropout == 0) return {{}, 0, 1, 0, 0};
  constexpr double kDraws = 65536;
  return {table_view<int64_t>(inputs.dropout_seed),
          static_cast<uint32_t>(std::floor(inputs.dropout * kDraws + 0.5)),
          inputs.dropout < 1 ? 1 / (1 - inputs.dropout) : 0,
          static_cast<uint32_t>(inputs.dropout_first_sequence * inputs.q.size[2]),
          static_cast<uint32_t>(inputs.dropout_sequence_step * inputs.q.size[2])};
}

bool is_uneven(const AttentionInputs& inputs) {
  return (inputs.window_left >= 0) != (inputs.window_right >= 0);
}

int64_t window_side(int64_t side) {
  constexpr int64_t kUnlimited = int64_t{1} << 33;
  return side < 0 ? kUnlimited : std::min(side, kUnlimited);
}

}  // namespace

void check_attention_inputs(const AttentionInputs& inputs) {
  check_batch(inputs);
  check_heads(inputs);
  check_options(inputs);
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

int64_t tiles_for(const AttentionInputs& inputs, int64_t rows, int tile_rows) {
  if (!inputs.offsets_q || rows == 0) return kernels::ceil_div<int64_t>(rows, tile_rows);
  return rows / tile_rows + sequence_count(inputs) + 2;  // see find_packed_tile
}

bool changes_scores(const AttentionInputs& inputs) {
  return scales_first(inputs) || inputs.mask || inputs.dropout > 0;
}

bool needs_general_kernel(const AttentionInputs& inputs) {
  return changes_scores(inputs) || inputs.block_table;
}

bool has_fine_bias(const AttentionInputs& inputs) {
  return is_finer_than_q(inputs, inputs.mask) || is_finer_than_q(inputs, inputs.alibi_slopes);
}

bool is_cache(const AttentionInputs& inputs) {
  return inputs.is_cache || inputs.cache_index || inputs.left_padding || inputs.block_table ||
         inputs.appended_keys > 0;
}

bool fills_hopper_tiles(const AttentionInputs& inputs, const Device& device, int64_t rows) {
  return fills_tiles(inputs, rows, kernels::kHopperRows, device.compute_units / 2);
}

int64_t blocks_for(const AttentionInputs& inputs, int64_t rows, int tile_rows) {
  return product_of(
      {inputs.batch_slices, inputs.q.size[0], inputs.k.size[2], tiles_for(inputs, rows, tile_rows)});
}

bool fills_tiles(const AttentionInputs& inputs, int64_t rows, int tile_rows, int64_t fewest_blocks) {
  return blocks_for(inputs, rows, tile_rows) >= fewest_blocks &&
         8 * rows >= 5 * tiles_for(inputs, rows, tile_rows) * tile_rows;
}

bool has_interior_tiles(const AttentionInputs& inputs, const TensorView<4>& first,
                        const TensorView<4>& second) {
  return !needs_general_kernel(inputs) && has_whole_chunks(first) && has_whole_chunks(second);
}

bool has_short_last_tile(const AttentionInputs& inputs, int64_t rows, int tile_rows) {
  return !is_uneven(inputs) && !inputs.offsets_q && rows > tile_rows &&
         (rows - 1) % tile_rows < tile_rows / 4;
}

kernels::TileScheduler block_order(const AttentionInputs& inputs, int64_t heads, int64_t tiles,
                                   const Device& device, int blocks_per_unit) {
  require_count("the number of workgroups", product_of({heads, tiles}),
                kMaxCount / 2);  // an order rounds the heads up
  if (heads == 0 || tiles == 0) return {};
  // A causal tile has up to twice the mean work, so a section needs a few rounds of blocks to even out.
  return kernels::TileScheduler::of(
      heads, tiles, is_uneven(inputs) ? int64_t{3} * device.compute_units * blocks_per_unit : 1,
      xcd_count(device));
}

int head_size_bucket(const AttentionInputs& inputs, std::initializer_list<int> sizes) {
  const int64_t widest = std::max(inputs.q.size[3], inputs.v.size[3]);
  for (const int size : sizes) {
    if (widest <= size) return size;
  }
  return kernels::kAnyHeadSize;
}

kernels::HeadsView heads_view(const TensorView<4>& view) {
  const auto& [batch_stride, position_stride, head_stride, column_stride] = view.stride;
  kernels::Access access = kernels::Access::chunks;
  if (!has_aligned_runs(view, 3)) {
    access = std::abs(position_stride) < std::abs(column_stride) ? kernels::Access::along_columns
                                                                 : kernels::Access::along_rows;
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

void require_dense_state(const TensorView<4>& state) {
  const auto dense = dense_view<4>(state.data, state.dtype, state.size);
  bool fits = has_aligned_runs(state, 3, alignof(kernels::SoftmaxState));
  for (const int dim : {1, 2}) fits &= state.size[dim] == 1 || state.stride[dim] == dense.stride[dim];
  require(fits || state.numel() == 0,
          "softmax_state must be dense within each batch, and aligned to 8 bytes, but has the strides ",
          state.stride);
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
  args.scales_first = scales_first(inputs);
  args.scale = scale_of(inputs);
  args.softcap = inputs.softcap;
  if (inputs.mask) args.mask = heads_first_view(*inputs.mask);
  args.alibi_slopes = table_view<float>(inputs.alibi_slopes);
  if (inputs.sinks) args.sinks = heads_first_view(*inputs.sinks);
  args.dropout = dropout_args(inputs);
  args.has_fine_bias = has_fine_bias(inputs);
  return args;
}

}  // namespace hipattn::host
