#include "host/indexer/inputs.h"

#include <algorithm>

#include "hip/indexer/tiles.h"
#include "host/indexer/checks.h"

namespace hipattn::host {
namespace {

// The keys of a row that have a place in k.
int64_t stored_keys(const IndexerInputs& inputs) {
  if (!inputs.block_table) return inputs.k.size[1];
  return inputs.k.size[0] == 0 ? 0 : std::min(inputs.paged_keys, table_capacity(inputs));
}

kernels::KeyArgs key_args(const IndexerInputs& inputs) {
  const auto& [pages, page_size, row] = inputs.k.size;
  kernels::KeyArgs keys{strided(inputs.k),
                        strided(inputs.k_scale),
                        strided(inputs.block_table),
                        kernels::Divisor::of(static_cast<int>(std::max<int64_t>(page_size, 1))),
                        static_cast<int>(pages),
                        inputs.is_packed,
                        inputs.is_shuffled,
                        has_aligned_runs(inputs.k, 2, sizeof(uint32_t)),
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

// No plan reads pos0, which moves with each step of decoding.
void compare_indexer_inputs(LaunchChecker& check, const IndexerInputs& planned, const IndexerInputs& params) {
  check.input("q", planned.q, params.q);
  check.input("k", planned.k, params.k);
  check.input("weights", planned.weights, params.weights);
  check.input("k_scale", planned.k_scale, params.k_scale);
  check.input("positions", planned.positions, params.positions);
  check.input("k_start", planned.k_start, params.k_start);
  check.input("k_end", planned.k_end, params.k_end);
  check.input("block_table", planned.block_table, params.block_table);
  check.option("scale", planned.scale, params.scale);
  check.option("round_to_half", planned.round_to_half, params.round_to_half);
  check.option("use_fast_accum", planned.use_fast_accum, params.use_fast_accum);
  check.option("causal", planned.causal, params.causal);
  check.option("ratio", planned.ratio, params.ratio);
  check.option("paged_keys", planned.paged_keys, params.paged_keys);
  check.option("is_packed", planned.is_packed, params.is_packed);
  check.option("is_shuffled", planned.is_shuffled, params.is_shuffled);
  check_indexer_numbers(params.scale, params.ratio, params.pos0);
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
