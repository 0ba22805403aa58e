// The checks of the indexer's arguments, for the C++ API and the torch ops alike (see host/common/operand.h).
// Each throws InvalidArgument, and relies on those above it.
#pragma once

#include <cmath>

#include "hip/indexer/shuffled_pages.h"
#include "hipattn/indexer.h"
#include "host/common/operand.h"

namespace hipattn::host {

// All of the checks below, and those of the fields that only a C++ caller can set.
void check_indexer_inputs(const IndexerInputs& inputs);

template <class Api>
bool is_fp8(const Operand<Api>& tensor) {
  return tensor.has_type(DType::e4m3fn) || tensor.has_type(DType::e4m3fnuz);
}

template <class Api>
void check_indexer_queries(const Operand<Api>& q, const Operand<Api>& weights) {
  require(is_float(q.type) || is_fp8(q), "q must be ",
          Api::name("f16, bf16, f32, e4m3fn or e4m3fnuz",
                    "float16, bfloat16, float32, float8_e4m3fn, float8_e4m3fnuz or (on the CPU) float64"),
          ", but is ", q.type);
  q.require_rank(4, "[batch, tokens, heads, head size]");
  require(q.shape[3] <= kMaxIndexerHeadSize, "q has the head size ", q.shape[3], ", but at most ",
          kMaxIndexerHeadSize, " is supported");
  require(weights.has_type(DType::f32) || weights.has_type(DType::f16) || weights.has_type(DType::bf16) ||
              weights.type == q.type,
          "weights must be ", Api::name("f32, f16, bf16", "float32, float16, bfloat16"),
          " or q's type, but is ", weights.type);
  weights.require_shape("[batch, tokens, heads]", q.shape.without_last(1));
  require_count("the batch size", known(q.shape[0]));
  require_count("the number of tokens", known(q.shape[1]));
  require_count("the number of heads", known(q.shape[2]));
  require_count("the head size", known(q.shape[3]));
}

// For dense keys, or a cache whose pages hold keys alone.
template <class Api>
void check_indexer_keys(const Operand<Api>& k, const Operand<Api>& k_scale, const Operand<Api>& q,
                        bool is_paged) {
  const char* layout = is_paged ? "[pages, page size, head size]" : "[batch, keys, head size]";
  require(k.rank() == 3, k.name, " must be ", layout,
          is_paged ? " or [pages, page size, 1, head size + 4]" : "", ", but has shape ", k.shape);
  require(k.type == q.type || (is_fp8(q) && is_fp8(k)), k.name, " must be ", q.type, ", but is ", k.type);
  k.require_shape(layout, {(is_paged ? k : q).shape[0], k.shape[1], q.shape[3]});
  k_scale.require_type(DType::f32);
  k_scale.require_shape(is_paged ? "[pages, page size]" : "[batch, keys]", k.shape.without_last(1));
  if (!is_paged) require_count("the number of keys", known(k.shape[1]));
}

inline constexpr int64_t kScaleBytes = sizeof(float);

// For a cache whose pages hold their scales too. Its type and its number of dimensions have been checked.
template <class Api>
void check_packed_keys(const Operand<Api>& k, const Operand<Api>& k_scale, const Operand<Api>& q) {
  require(is_fp8(q), "q must be fp8 to go with a packed ", k.name, ", but is ", q.type);
  require(!k_scale, "k_scale must be ", Api::name("absent", "None"), ", because a packed ", k.name,
          " holds its own scales");
  require((k.rank() == 3 || k.shape[2] == 1) && k.shape[-1] >= q.shape[3] + kScaleBytes, "a packed ", k.name,
          " must be ", Api::name("[pages, page size, head size + 4]", "[pages, page size, 1, head size + 4]"),
          ", with the head size ", q.shape[3], ", but has shape ", k.shape);
}

// For either form of a cache.
template <class Api>
void check_shuffled_keys(const Operand<Api>& k, const Operand<Api>& q) {
  constexpr int64_t kSide = kernels::kShuffleSide;
  require(is_fp8(q), "a shuffled ", k.name, " must hold fp8 keys, but is ", k.type);
  require(k.shape[1] % kSide == 0, "the page size of a shuffled ", k.name, " must be a multiple of ", kSide,
          ", but is ", k.shape[1]);
  require(q.shape[3] % kSide == 0, "the head size of a shuffled ", k.name, " must be a multiple of ", kSide,
          ", but is ", q.shape[3]);
  require_count("the number of bytes in a shuffled page",
                product_of({known(k.shape[1]), known(k.shape[-1])}));
}

template <class Api>
void check_indexer_table(const Operand<Api>& block_table, const Operand<Api>& k, const Operand<Api>& q) {
  const char* layout = "[batch, pages of a sequence]";
  block_table.require_rank(2, layout);
  block_table.require_type(DType::i32);
  block_table.require_shape(layout, {q.shape[0], block_table.shape[1]});
  require_count("the number of pages", known(k.shape[0]));
  require_count("the page size", known(k.shape[1]));
  require_count("the length of block_table", known(block_table.shape[1]));
}

// For the length of a row of scores or of top keys. Unlike the limit, its sign is checked even if it is
// symbolic.
template <class Size>
void check_row_length(const char* name, const char* what, const Size& length) {
  require(length >= 0, name, " must not be negative, but is ", length);
  require_count(what, known(length));
}

// For a key's index or a length, which there is one of for each token or for each batch.
template <class Api>
void check_key_bounds(const Operand<Api>& bounds, const Operand<Api>& q, bool per_token = true) {
  bounds.require_type(DType::i32);
  bounds.require_shape(per_token ? "[batch, tokens]" : "[batch]", q.shape.without_last(per_token ? 2 : 3));
}

// For the scores of listed keys.
template <class Api>
void check_indexer_lists(const Operand<Api>& indices, const Operand<Api>& q) {
  const char* layout = "[batch, tokens, topk]";
  q.require_float();
  indices.require_rank(3, layout);
  indices.require_type(DType::i32);
  indices.require_shape(layout, {q.shape[0], q.shape[1], indices.shape[2]});
  require_count("topk", known(indices.shape[2]));
}

inline void check_indexer_numbers(double scale, int64_t ratio, int64_t pos0) {
  require(std::isfinite(static_cast<float>(scale)), "scale must be finite in float32, but is ", scale);
  require(ratio >= 1, "ratio must be at least 1, but is ", ratio);
  constexpr int64_t kFarthest = int64_t{1} << 62;  // leaves room to add a token and a position
  require(pos0 >= -kFarthest && pos0 <= kFarthest, "pos0 must lie within 2^62 of 0, but is ", pos0);
}

}  // namespace hipattn::host
