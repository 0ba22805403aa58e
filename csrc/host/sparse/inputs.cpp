#include "host/sparse/inputs.h"

#include <algorithm>
#include <cmath>

#include "hip/sparse/records.h"
#include "host/attention/inputs.h"
#include "host/common/xcds.h"

namespace hipattn::host {
namespace {

using kernels::ceil_div;
using kernels::Divisor;

Divisor divisor_of(int64_t count) { return Divisor::of(static_cast<int>(std::max<int64_t>(count, 1))); }

bool has_whole_chunks(const TensorView<4>& k) {
  if (has_zero(k.size)) return false;
  if (is_fp8(k.dtype)) return has_whole_records(k);
  return has_aligned_runs(k, 3) && k.size[3] * element_bytes(k.dtype) % kernels::kChunkBytes == 0;
}

kernels::KeyListArgs list_args(const SparseAttentionInputs& inputs, const TensorView<4>& k,
                               const std::optional<TensorView<3>>& indices,
                               const std::optional<TensorView<2>>& lengths) {
  kernels::KeyListArgs list{};
  list.k = heads_view(k);
  list.page_size = divisor_of(inputs.is_paged ? k.size[1] : kMaxCount);
  list.has_whole_chunks = has_whole_chunks(k);
  if (lengths)
    list.lengths = {static_cast<const int32_t*>(lengths->data), lengths->stride[0], lengths->stride[1]};
  if (indices) {
    list.entries = static_cast<const int32_t*>(indices->data);
    std::tie(list.batch_stride, list.token_stride, list.entry_stride) = std::tuple_cat(indices->stride);
    list.count = static_cast<int>(indices->size[2]);
    list.limit = static_cast<int>(inputs.is_paged ? k.size[0] * k.size[1] : k.size[1]);
  } else if (const auto& table = inputs.block_table) {
    list.entries = static_cast<const int32_t*>(table->data);
    std::tie(list.batch_stride, list.entry_stride) = std::tuple_cat(table->stride);
    list.count = static_cast<int>(table->size[1] * k.size[1]);
    list.limit = static_cast<int>(k.size[0]);
  }
  return list;
}

}  // namespace

PathObstacles sparse_obstacles(const SparseAttentionInputs& inputs, const Device& device) {
  return {inputs.q.dtype == DType::f32 ? "sparse attention has no matrix kernel for float32"
                                       : matrix_obstacle(device, inputs.q.dtype)};
}

int sparse_size(const SparseAttentionInputs& inputs, int64_t value_size) {
  constexpr int kSmall = kernels::kSmallSparseSize;
  return inputs.q.size[3] <= kSmall && value_size <= kernels::value_columns(kSmall)
             ? kSmall
             : kernels::kLargeSparseSize;
}

int64_t unit_rows(const SparseAttentionInputs& inputs) {
  return inputs.q.size[2] / std::max<int64_t>(1, inputs.k.size[2]) *
         (inputs.block_table ? inputs.q.size[1] : 1);
}

int64_t list_count(const SparseAttentionInputs& inputs) {
  return inputs.q.size[0] * (inputs.block_table ? 1 : inputs.q.size[1]);
}

int64_t sparse_workgroups(const SparseAttentionInputs& inputs, const Device& device, int64_t pieces,
                          int rows) {
  const int64_t xcds = xcd_count(device), units = product_of({pieces, inputs.k.size[2]});
  require_count("the number of workgroups", units);
  const int64_t workgroups =
      product_of({ceil_div(units, xcds) * xcds, ceil_div<int64_t>(unit_rows(inputs), rows)});
  require_count("the number of workgroups", workgroups);
  return workgroups;
}

kernels::SparseArgs sparse_args(const SparseAttentionInputs& inputs, const Device& device, int64_t value_size,
                                int64_t pieces, int rows) {
  const auto& [batch, tokens, heads, head_size] = inputs.q.size;
  kernels::SparseArgs args{};
  args.q = heads_view(inputs.q);
  if (inputs.v && inputs.v->numel() > 0) args.v = heads_view(*inputs.v);
  if (inputs.sinks) args.sinks = heads_first_view(*inputs.sinks);
  args.lists[args.list_count++] = list_args(inputs, inputs.k, inputs.indices, inputs.lengths);
  if (inputs.extra_k)
    args.lists[args.list_count++] =
        list_args(inputs, *inputs.extra_k, inputs.extra_indices, inputs.extra_lengths);
  args.head_size = static_cast<int>(head_size);
  args.value_size = static_cast<int>(value_size);
  args.batch = static_cast<int>(batch);
  args.heads = static_cast<int>(heads);
  args.tokens = static_cast<int>(tokens);
  args.unit_rows = static_cast<int>(unit_rows(inputs));
  args.key_heads = divisor_of(inputs.k.size[2]);
  args.group = divisor_of(heads / args.key_heads.value);
  args.lists_in_batch = divisor_of(inputs.block_table ? 1 : tokens);
  args.scale = inputs.scale.value_or(
      static_cast<float>(1 / std::sqrt(static_cast<double>(std::max<int64_t>(head_size, 1)))));
  args.is_paged = inputs.is_paged;
  args.has_block_table = inputs.block_table.has_value();
  args.is_causal = inputs.causal;
  args.skips_past_end = inputs.skips_past_end && !inputs.block_table;
  args.row_tiles = divisor_of(ceil_div(args.unit_rows, rows));
  args.xcds = divisor_of(xcd_count(device));
  args.pieces = static_cast<int>(pieces);
  return args;
}

bool has_whole_records(const TensorView<4>& cache) {
  if (cache.size[3] != kernels::kV4Record.bytes) return has_aligned_runs(cache, 3);
  TensorView<4> pages = cache;
  pages.size[1] = 1;
  return has_aligned_runs(pages, 3) && (cache.size[1] == 1 || cache.stride[1] == cache.size[3]);
}

void compare_sparse_inputs(LaunchChecker& check, const SparseAttentionInputs& planned,
                           const SparseAttentionInputs& inputs) {
  check.input("q", planned.q, inputs.q);
  check.input("k", planned.k, inputs.k);
  check.input("v", planned.v, inputs.v);
  check.input("sinks", planned.sinks, inputs.sinks);
  check.input("indices", planned.indices, inputs.indices);
  check.input("lengths", planned.lengths, inputs.lengths);
  check.input("extra_k", planned.extra_k, inputs.extra_k);
  check.input("extra_indices", planned.extra_indices, inputs.extra_indices);
  check.input("extra_lengths", planned.extra_lengths, inputs.extra_lengths);
  check.input("block_table", planned.block_table, inputs.block_table);
  require(planned.scale == inputs.scale, "the plan was made for another scale");
  check.option("is_paged", planned.is_paged, inputs.is_paged);
  check.option("skips_past_end", planned.skips_past_end, inputs.skips_past_end);
  check.option("causal", planned.causal, inputs.causal);
}

void check_saved_results(const TensorView<4>& out, const std::optional<TensorView<4>>& residual,
                         const std::optional<TensorView<4>>& state) {
  if (residual) {
    require(out.dtype != DType::f32, "out_residual is for a 16-bit out");
    require_tensor("out_residual", *residual, out.dtype, out.size);
  }
  if (state) require_tensor("softmax_state", *state, DType::f32, {out.size[0], out.size[1], out.size[2], 2});
}

void check_saved_layouts(const TensorView<4>& out, const std::optional<TensorView<4>>& residual,
                         const std::optional<TensorView<4>>& state) {
  const auto lies_like = [](const TensorView<4>& view, const TensorView<4>& other) {
    bool is_alike = true;
    for (int dim = 0; dim < 4; ++dim)
      is_alike &= view.size[dim] == 1 || view.stride[dim] == other.stride[dim];
    return is_alike || view.numel() == 0;
  };
  require_contiguous_rows("out", out);
  if (residual) {
    require(lies_like(*residual, out) && (has_aligned_runs(*residual, 3) || !has_aligned_runs(out, 3)),
            "out_residual must have the strides and the alignment of out");
  }
  if (state) {
    require(
        lies_like(*state, dense_view<4>(nullptr, DType::f32, state->size)) && has_aligned_runs(*state, 3, 8),
        "softmax_state must be dense, and start on a multiple of 8 bytes");
  }
}

}  // namespace hipattn::host
