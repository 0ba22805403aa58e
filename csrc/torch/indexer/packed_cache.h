// DeepGEMM's packed cache, which only the torch ops take. Each page holds its fp8 keys, and then their
// scales.
#pragma once

#include "hipattn/indexer.h"
#include "torch/common/call.h"

namespace hipattn::ops {

inline constexpr int64_t kScaleBytes = sizeof(float);

inline bool is_fp8_type(at::ScalarType type) {
  return type == at::kFloat8_e4m3fn || type == at::kFloat8_e4m3fnuz;
}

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

// Bytes take their format from `k_dtype`.
inline void view_packed_cache(IndexerInputs& inputs, const Call& call, const at::Tensor& cache,
                              at::ScalarType k_dtype) {
  const int64_t pages = cache.size(0), slots = cache.size(1), head_size = inputs.q.size[3];
  auto* bytes = static_cast<char*>(call.data_of("k_cache", cache));
  const DType format = k_dtype == at::kFloat8_e4m3fn ? DType::e4m3fn : DType::e4m3fnuz;
  inputs.k = {bytes, format, {pages, slots, head_size}, {cache.stride(0), head_size, 1}};
  inputs.k_scale = {cache.numel() == 0 ? bytes : bytes + slots * head_size,
                    DType::f32,
                    {pages, slots},
                    {cache.stride(0) / kScaleBytes, 1}};
}

}  // namespace hipattn::ops
