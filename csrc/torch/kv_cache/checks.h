// Checks of flash_attn_with_kvcache's arguments, under flash-attn's names. They read symbolic sizes.
#pragma once

#include "hipattn/kv_cache.h"
#include "torch/attention/checks.h"

namespace hipattn::ops {

inline void check_like_q(const char* name, const at::Tensor& tensor, const at::Tensor& q) {
  require_same_device(name, tensor, "q", q);
  host::require(tensor.dim() == 4, name, " must be [batch, length, heads, head size], but has shape ",
                tensor.sym_sizes());
  host::require(tensor.scalar_type() == q.scalar_type(), name, " must have q's type, ",
                TypeName{q.scalar_type()}, ", but is ", TypeName{tensor.scalar_type()});
  host::require(tensor.sym_size(3) <= kMaxAttentionHeadSize, name, " has the head size ", tensor.sym_size(3),
                ", but at most ", kMaxAttentionHeadSize, " is supported");
}

inline void check_caches(const at::Tensor& q, const at::Tensor& k_cache, const at::Tensor& v_cache) {
  using host::require;
  require_strided("q", q);
  require(is_float_type(q), "q must be float16, bfloat16, float32 or (on the CPU) float64, but is ",
          TypeName{q.scalar_type()});
  check_like_q("q", q, q);
  check_like_q("k_cache", k_cache, q);
  check_like_q("v_cache", v_cache, q);
  const c10::SymIntArrayRef q_size = q.sym_sizes(), k_size = k_cache.sym_sizes(),
                            v_size = v_cache.sym_sizes();
  require(k_size[3] == q_size[3], "k_cache must have q's head size, ", q_size[3], ", but has shape ", k_size);
  require(v_size.slice(0, 3) == k_size.slice(0, 3), "v_cache must have the first three sizes of k_cache, ",
          k_size, ", but has shape ", v_size);
  require(q_size[2] == k_size[2] || (k_size[2] > 0 && q_size[2] % k_size[2] == 0), "k_cache has ", k_size[2],
          " heads, but must have a number that divides q's ", q_size[2]);
}

// Returns the positions that the cache has for one sequence.
inline c10::SymInt check_cache_layout(const at::Tensor& q, const at::Tensor& k_cache,
                                      const OptionalTensor& batch_idx, const OptionalTensor& block_table) {
  using host::require;
  if (batch_idx) check_lengths("cache_batch_idx", *batch_idx, q);
  if (!block_table) {
    require(batch_idx || k_cache.sym_size(0) >= q.sym_size(0), "k_cache must hold at least q's ",
            q.sym_size(0), " sequences, or come with cache_batch_idx or block_table, but has shape ",
            k_cache.sym_sizes());
    check_attention_sizes(known(q.sym_size(0)), q, k_cache, block_table);
    return k_cache.sym_size(1);
  }
  require(!batch_idx, "block_table and cache_batch_idx are both given, but at most one may be");
  require_same_device("block_table", *block_table, "q", q);
  require(block_table->scalar_type() == at::kInt, "block_table must be int32, but is ",
          TypeName{block_table->scalar_type()});
  require(block_table->dim() == 2 && block_table->sym_size(0) == q.sym_size(0),
          "block_table must have shape [batch, pages] = [", q.sym_size(0), ", any], but has ",
          block_table->sym_sizes());
  require(k_cache.sym_size(1) % kPageSizeMultiple == 0, "k_cache's page size must be a multiple of ",
          kPageSizeMultiple, ", but is ", k_cache.sym_size(1));
  check_attention_sizes(known(q.sym_size(0)), q, k_cache, block_table);
  return k_cache.sym_size(1) * block_table->sym_size(1);
}

inline void check_appended(const char* name, const at::Tensor& tokens, const at::Tensor& cache,
                           const at::Tensor& q, const at::Tensor& k) {
  check_like_q(name, tokens, q);
  const c10::SymDimVector size{q.sym_size(0), k.sym_size(1), cache.sym_size(2), cache.sym_size(3)};
  host::require(tokens.sym_sizes() == c10::SymIntArrayRef(size), name,
                " must have shape [batch, new tokens, cache heads, head size] = ", c10::SymIntArrayRef(size),
                ", but has ", tokens.sym_sizes());
  host::require_count("the number of rows to append",
                      host::product_of({known(size[0]), known(size[1]), known(size[2])}));
  for (int64_t dim = 0; dim < 4; ++dim) {
    host::require(cache.sym_stride(dim) != 0 || cache.sym_size(dim) == 1 || cache.sym_numel() == 0, name,
                  "_cache is written, so it can't be broadcast, but has strides ", cache.sym_strides());
  }
}

inline void check_rotary(const at::Tensor& cos, const at::Tensor& sin, const at::Tensor& q,
                         const c10::SymInt& capacity) {
  using host::require;
  require_same_device("rotary_cos", cos, "q", q);
  require_same_device("rotary_sin", sin, "q", q);
  require(cos.scalar_type() == q.scalar_type() || cos.scalar_type() == at::kFloat,
          "rotary_cos must be float32 or have q's type, ", TypeName{q.scalar_type()}, ", but is ",
          TypeName{cos.scalar_type()});
  require(cos.dim() == 2 && cos.sym_size(1) * 2 <= q.sym_size(3),
          "rotary_cos must be [positions, rotary_dim / 2] with rotary_dim at most q's head size, ",
          q.sym_size(3), ", but has shape ", cos.sym_sizes());
  require(cos.sym_size(0) >= capacity && cos.sym_size(0) > 0,
          "rotary_cos must have a row for each of the cache's ", capacity,
          " positions, and at least one, but has shape ", cos.sym_sizes());
  require(sin.scalar_type() == cos.scalar_type() && sin.sym_sizes() == cos.sym_sizes(),
          "rotary_sin must be like rotary_cos, ", TypeName{cos.scalar_type()}, " ", cos.sym_sizes(),
          ", but is ", TypeName{sin.scalar_type()}, " ", sin.sym_sizes());
}

inline void require_with(const char* name, bool is_given, const char* other, bool other_is_given) {
  host::require(!is_given || other_is_given, name, " needs ", other, ", which is None");
}

}  // namespace hipattn::ops
