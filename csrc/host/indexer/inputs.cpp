#include "host/indexer/inputs.h"

#include <algorithm>
#include <cmath>

#include "host/common/limits.h"

namespace hipattn::host {
namespace {

using kernels::Access;
using kernels::Strided;

void check_operands(const IndexerInputs& inputs) {
  const auto& [batch, tokens, heads, head_size] = inputs.q.size;
  const DType dtype = inputs.q.dtype;
  require(is_float(dtype) || is_fp8(dtype), "q must be f16, bf16, f32, e4m3fn or e4m3fnuz, but is ", dtype);
  require(inputs.k.dtype == dtype || (is_fp8(dtype) && is_fp8(inputs.k.dtype)), "k must be ",
          is_fp8(dtype) ? "fp8" : name_of(dtype), " like q, but is ", inputs.k.dtype);
  require(is_float(inputs.weights.dtype) || inputs.weights.dtype == dtype,
          "weights must be f16, bf16, f32 or q's type, but is ", inputs.weights.dtype);
  require(head_size <= kMaxIndexerHeadSize, "q has the head size ", head_size, ", but at most ",
          kMaxIndexerHeadSize, " is supported");

  const auto& k_size = inputs.k.size;
  require_tensor("k", inputs.k, inputs.k.dtype,
                 {inputs.block_table ? k_size[0] : batch, k_size[1], head_size});
  require_tensor("weights", inputs.weights, inputs.weights.dtype, {batch, tokens, heads});
  if (inputs.k_scale) require_tensor("k_scale", *inputs.k_scale, DType::f32, {k_size[0], k_size[1]});
  require(std::isfinite(inputs.scale), "scale must be finite, but is ", inputs.scale);
  require_count("the head size", head_size);
  check_indexer_sizes(batch, tokens, heads, key_count(inputs));
}

void check_visibility(const IndexerInputs& inputs) {
  const int64_t batch = inputs.q.size[0];
  require(inputs.ratio >= 1, "ratio must be at least 1, but is ", inputs.ratio);
  check_first_position(inputs.pos0);
  if (inputs.positions) require_tensor("positions", *inputs.positions, DType::i32, {batch});
  if (inputs.k_start) require_tensor("k_start", *inputs.k_start, DType::i32, {batch, inputs.q.size[1]});
  if (inputs.k_end) require_tensor("k_end", *inputs.k_end, DType::i32, {batch, inputs.q.size[1]});
}

void check_pages(const IndexerInputs& inputs) {
  if (!inputs.block_table) {
    require(inputs.paged_keys == 0, "paged_keys is ", inputs.paged_keys, ", but there is no block_table");
    return;
  }
  require_tensor("block_table", *inputs.block_table, DType::i32,
                 {inputs.q.size[0], inputs.block_table->size[1]});
  require(inputs.paged_keys >= 0, "paged_keys must not be negative, but is ", inputs.paged_keys);
  check_indexer_page_sizes(inputs.k.size[0], inputs.k.size[1], inputs.block_table->size[1]);
}

// The keys of a row that have a place in k.
int64_t stored_keys(const IndexerInputs& inputs) {
  if (!inputs.block_table) return inputs.k.size[1];
  return inputs.k.size[0] == 0 ? 0 : std::min(inputs.paged_keys, table_reach(inputs));
}

template <int Rank>
Strided<Rank> strided(const TensorView<Rank>& view) {
  Strided<Rank> result{view.data, {}, view.dtype, Access::chunks};
  std::copy(view.stride.begin(), view.stride.end(), result.stride);
  if (!has_aligned_runs(view, Rank - 1)) {
    result.access =
        view.stride[Rank - 2] < view.stride[Rank - 1] ? Access::along_columns : Access::along_rows;
  }
  return result;
}

Strided<2> strided(const std::optional<TensorView<2>>& view) { return view ? strided(*view) : Strided<2>{}; }

}  // namespace

void check_indexer_inputs(const IndexerInputs& inputs) {
  check_pages(inputs);
  check_operands(inputs);
  check_visibility(inputs);
}

int64_t key_count(const IndexerInputs& inputs) {
  return inputs.block_table ? inputs.paged_keys : inputs.k.size[1];
}

int64_t table_reach(const IndexerInputs& inputs) {
  return inputs.block_table ? inputs.block_table->size[1] * inputs.k.size[1] : 0;
}

kernels::IndexerScoresArgs indexer_args(const IndexerInputs& inputs) {
  kernels::IndexerScoresArgs args{};
  args.q = strided(inputs.q);
  args.weights = strided(inputs.weights);
  args.keys = {strided(inputs.k),
               strided(inputs.k_scale),
               strided(inputs.block_table),
               kernels::Divisor::of(static_cast<int>(std::max<int64_t>(inputs.k.size[1], 1))),
               static_cast<int>(inputs.k.size[0]),
               has_aligned_runs(inputs.k, 2, sizeof(uint32_t))};
  args.visibility = {strided(inputs.k_start),
                     strided(inputs.k_end),
                     {},
                     inputs.pos0,
                     inputs.ratio,
                     static_cast<int>(stored_keys(inputs)),
                     inputs.causal};
  if (inputs.positions) {
    args.visibility.positions.data = inputs.positions->data;
    args.visibility.positions.stride[0] = inputs.positions->stride[0];
  }
  args.heads = static_cast<int>(inputs.q.size[2]);
  // With no heads, no key is read: a NaN in one must not reach the empty sum.
  args.head_size = args.heads == 0 ? 0 : static_cast<int>(inputs.q.size[3]);
  args.scale = inputs.scale;
  args.out_keys = static_cast<int>(key_count(inputs));
  return args;
}

}  // namespace hipattn::host
