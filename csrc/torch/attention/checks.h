// Checks of attention's arguments. They read symbolic sizes, so that one set serves every device and tracing.
#pragma once

#include <cmath>
#include <optional>

#include "hipattn/attention.h"
#include "torch/common/call.h"

namespace hipattn::ops {

// With `paged`, the first dimension of k and v counts pages, not the batch.
inline void check_attention_operands(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                                     int64_t rank, bool paged = false) {
  using host::require;
  require(is_float_type(q), "q must be float16, bfloat16, float32 or (on the CPU) float64, but is ",
          TypeName{q.scalar_type()});
  for (const auto& [name, tensor] : {std::pair("q", &q), std::pair("k", &k), std::pair("v", &v)}) {
    require(tensor->dim() == rank, name, " must be [batch, length, heads, head size], but has shape ",
            tensor->sym_sizes());
    require_same_device(name, *tensor, "q", q);
    require(tensor->scalar_type() == q.scalar_type(), name, " must have q's type, ",
            TypeName{q.scalar_type()}, ", but is ", TypeName{tensor->scalar_type()});
    require(tensor->sym_sizes().back() <= kMaxAttentionHeadSize, name, " has the head size ",
            tensor->sym_sizes().back(), ", but at most ", kMaxAttentionHeadSize, " is supported");
  }
  const c10::SymIntArrayRef q_size = q.sym_sizes(), k_size = k.sym_sizes(), v_size = v.sym_sizes();
  require((paged || k_size.slice(0, rank - 3) == q_size.slice(0, rank - 3)) && k_size.back() == q_size.back(),
          "k must have the batch and head size of q, ", q_size, ", but has shape ", k_size);
  require(v_size.slice(0, rank - 1) == k_size.slice(0, rank - 1),
          "v must have the batch, length and heads of k, ", k_size, ", but has shape ", v_size);
  const c10::SymInt &heads = q_size[rank - 2], &key_heads = k_size[rank - 2];
  require(heads == key_heads || (key_heads > 0 && heads % key_heads == 0), "k has ", key_heads,
          " heads, but must have a number that divides q's ", heads);
}

inline void check_attention_sizes(int64_t sequences, const at::Tensor& q, const at::Tensor& k,
                                  const OptionalTensor& block_table) {
  const int64_t heads = known(q.sym_size(-2));
  host::check_attention_sizes({sequences, known(q.sym_size(-3)), heads, known(k.sym_size(0)),
                               known(k.sym_size(-3)), k.sym_size(-2).maybe_as_int().value_or(heads),
                               block_table ? known(block_table->sym_size(1)) : 1});
}

inline void check_attention_mask(const at::Tensor& mask, const at::Tensor& q, const at::Tensor& k) {
  require_same_device("mask", mask, "q", q);
  host::require(mask.scalar_type() == at::kBool || is_float_type(mask), "mask must be bool or float, but is ",
                TypeName{mask.scalar_type()});
  c10::SymDimVector scores(q.sym_sizes().slice(0, q.dim() - 3));
  scores.append({q.sym_size(-2), q.sym_size(-3), k.sym_size(-3)});
  bool fits = mask.dim() <= q.dim();
  for (int64_t back = 1; fits && back <= mask.dim(); ++back) {
    fits = mask.sym_size(-back) == 1 || mask.sym_size(-back) == scores[scores.size() - back];
  }
  host::require(fits, "mask must broadcast to [batch, heads, queries, keys] = ", c10::SymIntArrayRef(scores),
                ", but has shape ", mask.sym_sizes());
}

inline void check_lengths(const char* name, const at::Tensor& lengths, const at::Tensor& q) {
  require_same_device(name, lengths, "q", q);
  host::require(lengths.scalar_type() == at::kInt, name, " must be int32, but is ",
                TypeName{lengths.scalar_type()});
  host::require(lengths.sym_sizes() == q.sym_sizes().slice(0, 1), name, " must have shape [batch] = [",
                q.sym_size(0), "], but has ", lengths.sym_sizes());
}

inline void check_alibi_slopes(const at::Tensor& slopes, const at::Tensor& q, const c10::SymInt& batch) {
  require_same_device("alibi_slopes", slopes, "q", q);
  host::require(slopes.scalar_type() == at::kFloat, "alibi_slopes must be float32, but is ",
                TypeName{slopes.scalar_type()});
  const bool batch_fits =
      slopes.dim() == 1 || (slopes.dim() == 2 && (slopes.sym_size(0) == 1 || slopes.sym_size(0) == batch));
  host::require(batch_fits && slopes.sym_size(-1) == q.sym_size(-2),
                "alibi_slopes must have shape [heads] or [batch, heads] = [", batch, ", ", q.sym_size(-2),
                "], but has ", slopes.sym_sizes());
}

inline void check_alibi_slopes(const at::Tensor& slopes, const at::Tensor& q) {
  check_alibi_slopes(slopes, q, q.sym_size(0));
}

inline void check_sinks(const at::Tensor& sinks, const at::Tensor& q) {
  require_same_device("sinks", sinks, "q", q);
  host::require(is_float_type(sinks), "sinks must be float, but is ", TypeName{sinks.scalar_type()});
  host::require(sinks.dim() == 1 && sinks.sym_size(0) == q.sym_size(-2), "sinks must have shape [heads] = [",
                q.sym_size(-2), "], but has ", sinks.sym_sizes());
}

inline void check_attention_numbers(std::optional<double> scale, double softcap, int64_t window_left,
                                    int64_t window_right) {
  using host::require;
  require(std::isfinite(static_cast<float>(scale.value_or(1))), "scale must be finite in float32, but is ",
          scale.value_or(1));
  host::check_softcap(softcap, static_cast<float>(scale.value_or(1)));
  require(window_left >= -1 && window_right >= -1,
          "each side of the window must be a number of keys, or -1 for no limit, but they are (", window_left,
          ", ", window_right, ")");
}

}  // namespace hipattn::ops
