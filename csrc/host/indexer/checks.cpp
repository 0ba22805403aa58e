#include "host/indexer/checks.h"

namespace hipattn::host {

void check_indexer_inputs(const IndexerInputs& inputs) {
  const auto q = CppApi::operand("q", inputs.q);
  const auto k = CppApi::operand("k", inputs.k);
  check_indexer_queries(q, CppApi::operand("weights", inputs.weights));
  const auto k_scale = CppApi::operand("k_scale", inputs.k_scale);
  if (inputs.is_packed) {
    require(inputs.block_table.has_value(), "is_packed is set, but there is no block_table");
    require(is_fp8(k), "a packed k must be e4m3fn or e4m3fnuz, but is ", k.type);
    check_packed_keys(k, k_scale, q);
    require_count("the number of bytes in a packed page", product_of({k.shape[1], k.shape[2]}));
  } else {
    check_indexer_keys(k, k_scale, q, inputs.block_table.has_value());
  }
  if (inputs.is_shuffled) {
    require(inputs.block_table.has_value(), "is_shuffled is set, but there is no block_table");
    check_shuffled_keys(k, q);
  }
  if (inputs.block_table) check_indexer_table(CppApi::operand("block_table", inputs.block_table), k, q);
  require(inputs.block_table || inputs.paged_keys == 0, "paged_keys is ", inputs.paged_keys,
          ", but there is no block_table");
  check_row_length("paged_keys", "the number of keys", inputs.paged_keys);
  check_key_bounds(CppApi::operand("positions", inputs.positions), q, /*per_token=*/false);
  check_key_bounds(CppApi::operand("k_start", inputs.k_start), q);
  check_key_bounds(CppApi::operand("k_end", inputs.k_end), q);
  check_indexer_numbers(inputs.scale, inputs.ratio, inputs.pos0);
}

}  // namespace hipattn::host
