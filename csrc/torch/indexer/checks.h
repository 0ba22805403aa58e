// Checks of the indexer's arguments. They read symbolic sizes, so that one set serves every device and
// tracing.
#pragma once

#include <cmath>
#include <optional>

#include "hipattn/indexer.h"
#include "torch/common/call.h"

namespace hipattn::ops {

inline constexpr int64_t kScaleBytes = sizeof(float);

inline bool is_fp8_type(at::ScalarType type) {
  return type == at::kFloat8_e4m3fn || type == at::kFloat8_e4m3fnuz;
}

inline void check_indexer_tensor(const char* name, const at::Tensor& tensor, const at::Tensor& q,
                                 at::ScalarType type, const char* layout, c10::SymIntArrayRef size) {
  require_same_device(name, tensor, "q", q);
  host::require(tensor.scalar_type() == type, name, " must be ", TypeName{type}, ", but is ",
                TypeName{tensor.scalar_type()});
  host::require(tensor.sym_sizes() == size, name, " must have shape ", layout, " = ", size, ", but has ",
                tensor.sym_sizes());
}

inline void check_indexer_queries(const at::Tensor& q, const at::Tensor& weights) {
  using host::require;
  require_strided("q", q);
  require_strided("weights", weights);
  const at::ScalarType type = q.scalar_type(), weight_type = weights.scalar_type();
  const auto is_wide = [](at::ScalarType t) {
    return t == at::kHalf || t == at::kBFloat16 || t == at::kFloat;
  };
  require(
      is_wide(type) || is_fp8_type(type) || type == at::kDouble,
      "q must be float16, bfloat16, float32, float8_e4m3fn, float8_e4m3fnuz or (on the CPU) float64, but is ",
      TypeName{type});
  require(q.dim() == 4, "q must be [batch, tokens, heads, head size], but has shape ", q.sym_sizes());
  require(q.sym_size(3) <= kMaxIndexerHeadSize, "q has the head size ", q.sym_size(3), ", but at most ",
          kMaxIndexerHeadSize, " is supported");
  require(is_wide(weight_type) || weight_type == type,
          "weights must be float32, float16, bfloat16 or q's type, but is ", TypeName{weight_type});
  check_indexer_tensor("weights", weights, q, weight_type, "[batch, tokens, heads]",
                       q.sym_sizes().slice(0, 3));
}

// Dense keys, or a cache whose pages hold keys alone.
inline void check_indexer_keys(const at::Tensor& k, const OptionalTensor& k_scale, const at::Tensor& q,
                               bool paged) {
  const char* name = paged ? "k_cache" : "k";
  require_strided(name, k);
  const char* layout = paged ? "[pages, page size, head size]" : "[batch, keys, head size]";
  host::require(k.dim() == 3, name, " must be ", layout,
                paged ? " or [pages, page size, 1, head size + 4]" : "", ", but has shape ", k.sym_sizes());
  const bool both_fp8 = is_fp8_type(q.scalar_type()) && is_fp8_type(k.scalar_type());
  check_indexer_tensor(name, k, q, (both_fp8 ? k : q).scalar_type(), layout,
                       {(paged ? k : q).sym_size(0), k.sym_size(1), q.sym_size(3)});
  if (k_scale)
    check_indexer_tensor("k_scale", *k_scale, q, at::kFloat, paged ? "[pages, page size]" : "[batch, keys]",
                         k.sym_sizes().slice(0, 2));
}

// A cache whose pages hold their fp8 keys, and then their scales.
inline void check_packed_cache(const at::Tensor& cache, const OptionalTensor& k_scale, const at::Tensor& q) {
  using host::require;
  require_same_device("k_cache", cache, "q", q);
  require(is_fp8_type(q.scalar_type()), "q must be fp8 to go with a packed k_cache, but is ",
          TypeName{q.scalar_type()});
  require(cache.scalar_type() == at::kByte || is_fp8_type(cache.scalar_type()),
          "a packed k_cache must be uint8, float8_e4m3fn or float8_e4m3fnuz, but is ",
          TypeName{cache.scalar_type()});
  require(!k_scale, "k_scale must be None, because a packed k_cache holds its own scales");
  const c10::SymIntArrayRef size = cache.sym_sizes(), stride = cache.sym_strides();
  require(size[2] == 1 && size[3] >= q.sym_size(3) + kScaleBytes,
          "a packed k_cache must be [pages, page size, 1, head size + 4], with the head size ", q.sym_size(3),
          ", but has shape ", size);
  if (cache.sym_numel() == 0) return;
  require(stride[3] == 1 && (size[1] == 1 || stride[1] == size[3]),
          "each page of a packed k_cache must be contiguous, but the strides are ", stride);
  require((cache.sym_storage_offset() + size[1] * q.sym_size(3)) % kScaleBytes == 0 &&
              (size[0] == 1 || stride[0] % kScaleBytes == 0),
          "the scales in a packed k_cache must lie on 4-byte boundaries, but it has shape ", size,
          ", strides ", stride, " and storage offset ", cache.sym_storage_offset());
}

inline void check_indexer_pages(const at::Tensor& block_table, const at::Tensor& seqlens_k,
                                const at::Tensor& q) {
  require_strided("block_table", block_table);
  host::require(block_table.dim() == 2, "block_table must be [batch, pages of a sequence], but has shape ",
                block_table.sym_sizes());
  check_indexer_tensor("block_table", block_table, q, at::kInt, "[batch, pages of a sequence]",
                       {q.sym_size(0), block_table.sym_size(1)});
  const bool per_token = seqlens_k.dim() > 1;
  check_indexer_tensor("seqlens_k", seqlens_k, q, at::kInt, per_token ? "[batch, tokens]" : "[batch]",
                       q.sym_sizes().slice(0, per_token ? 2 : 1));
}

inline void check_indexer_range(const char* name, const OptionalTensor& bound, const at::Tensor& q) {
  if (bound) check_indexer_tensor(name, *bound, q, at::kInt, "[batch, tokens]", q.sym_sizes().slice(0, 2));
}

inline void check_indexer_sizes(const at::Tensor& q, const c10::SymInt& keys) {
  host::check_indexer_sizes(known(q.sym_size(0)), known(q.sym_size(1)), known(q.sym_size(2)), known(keys));
}

inline void check_indexer_numbers(double scale, int64_t ratio, const std::optional<c10::SymInt>& topk) {
  using host::require;
  require(std::isfinite(static_cast<float>(scale)), "scale must be finite in float32, but is ", scale);
  require(ratio >= 1, "ratio must be at least 1, but is ", ratio);
  if (!topk) return;
  require(*topk >= 0, "topk must not be negative, but is ", *topk);
  host::require_count("topk", known(*topk));
}

}  // namespace hipattn::ops
