// DeepGEMM's packed cache, [pages, page size, 1, head size + 4]. Each page holds its fp8 keys, and then their
// scales.
#pragma once

#include "hipattn/indexer.h"
#include "host/indexer/checks.h"
#include "torch/common/call.h"

namespace hipattn::ops {

// The first tensor of `api` is q.
inline void check_packed_cache(const TorchApi& api, const at::Tensor& k_cache,
                               const OptionalTensor& k_scale) {
  const auto cache = api.operand("k_cache", k_cache);
  cache.require_rank(4, "[pages, page size, 1, head size + 4]");
  host::require(k_cache.scalar_type() == at::kByte || host::is_fp8(cache),
                "a packed k_cache must be uint8, float8_e4m3fn or float8_e4m3fnuz, but is ", cache.type);
  host::check_packed_keys(cache, api.operand("k_scale", k_scale), api.operand("q", api.first));
}

// Bytes take their format from `k_dtype`. Every kernel takes views of the keys and the scales, so it gives
// those where they exist.
inline void view_packed_cache(IndexerInputs& inputs, const Call& call, const at::Tensor& cache,
                              at::ScalarType k_dtype) {
  using host::kScaleBytes;
  const int64_t pages = cache.size(0), slots = cache.size(1), row = cache.size(3),
                head_size = inputs.q.size[3];
  auto* bytes = static_cast<char*>(call.data_of("k_cache", cache));
  const DType format = k_dtype == at::kFloat8_e4m3fn ? DType::e4m3fn : DType::e4m3fnuz;
  char* scales = cache.numel() == 0 ? bytes : bytes + slots * head_size;
  const bool has_contiguous_pages = cache.stride(3) == 1 && (slots == 1 || cache.stride(1) == row);
  const bool has_aligned_scales = reinterpret_cast<uintptr_t>(scales) % kScaleBytes == 0 &&
                                  (pages == 1 || cache.stride(0) % kScaleBytes == 0);
  inputs.is_packed = !has_contiguous_pages || !has_aligned_scales;
  if (inputs.is_packed) {
    inputs.k = {bytes, format, {pages, slots, row}, {cache.stride(0), cache.stride(1), cache.stride(3)}};
    return;
  }
  inputs.k = {bytes, format, {pages, slots, head_size}, {cache.stride(0), head_size, 1}};
  inputs.k_scale = {scales, DType::f32, {pages, slots}, {cache.stride(0) / kScaleBytes, 1}};
}

}  // namespace hipattn::ops
