#include "host/indexer/inputs.h"

#include <algorithm>

#include "hip/indexer/tiles.h"
#include "host/common/checks.h"

namespace hipattn::host {
namespace {

using kernels::Access;
using kernels::Strided;

// The keys of a row that have a place in k.
int64_t stored_keys(const IndexerInputs& inputs) {
  if (!inputs.block_table) return inputs.k.size[1];
  return inputs.k.size[0] == 0 ? 0 : std::min(inputs.paged_keys, table_capacity(inputs));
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

kernels::KeyArgs key_args(const IndexerInputs& inputs) {
  const auto& [pages, page_size, row] = inputs.k.size;
  kernels::KeyArgs keys{strided(inputs.k),
                        strided(inputs.k_scale),
                        strided(inputs.block_table),
                        kernels::Divisor::of(static_cast<int>(std::max<int64_t>(page_size, 1))),
                        static_cast<int>(pages),
                        has_aligned_runs(inputs.k, 2, sizeof(uint32_t)),
                        inputs.is_packed,
                        inputs.is_shuffled,
                        {},
                        0};
  if ((!inputs.is_packed && !inputs.is_shuffled) || page_size == 0) return keys;
  const int64_t head_size = inputs.q.size[3];
  keys.has_aligned_words &= (row | head_size) % int64_t{sizeof(uint32_t)} == 0;
  keys.packed_row = kernels::Divisor::of(static_cast<int>(std::max<int64_t>(row, 1)));
  keys.packed_scales_at = static_cast<int>(page_size * head_size);
  return keys;
}

}  // namespace

int64_t key_count(const IndexerInputs& inputs) {
  return inputs.block_table ? inputs.paged_keys : inputs.k.size[1];
}

int64_t table_capacity(const IndexerInputs& inputs) {
  return inputs.block_table ? inputs.block_table->size[1] * inputs.k.size[1] : 0;
}

int64_t padded_heads(const IndexerInputs& inputs) {
  return kernels::ceil_div<int64_t>(inputs.q.size[2], kernels::kStepHeads) * kernels::kStepHeads;
}

kernels::IndexerScoresArgs indexer_args(const IndexerInputs& inputs) {
  kernels::IndexerScoresArgs args{};
  args.q = strided(inputs.q);
  args.weights = strided(inputs.weights);
  args.keys = key_args(inputs);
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
