// Sparse attention's arguments as torch's ops have them, and their way into the C++ API.
#pragma once

#include "hipattn/sparse_attention.h"
#include "torch/common/arguments.h"
#include "torch/common/call.h"

namespace hipattn::ops {

// Members have the names of hipattn::SparseAttentionInputs. Each op lists those that it takes.
struct SparseInputs : ArgumentStruct {
  at::Tensor q, k;
  OptionalTensor v, sinks, indices, lengths, extra_k, extra_indices, extra_lengths, block_table;
  std::optional<double> scale;
  bool is_paged = false, causal = false;
};

inline bool starts_with_values(const TensorView<4>& k, const TensorView<4>& v) {
  bool is_view = v.data == k.data && v.size[3] <= k.size[3];
  for (int dim = 0; dim < 4; ++dim) is_view &= v.size[dim] == 1 || v.stride[dim] == k.stride[dim];
  return is_view;
}

inline void view_sparse_inputs(const Call& call, const SparseInputs& inputs, SparseAttentionInputs& params) {
  params.q = call.view<4>("q", inputs.q);
  params.k = call.view<4>("k", inputs.k);
  params.v = call.view<4>("v", inputs.v);
  if (params.v && starts_with_values(params.k, *params.v)) params.v.reset();
  params.sinks = call.view<1>("sinks", inputs.sinks);
  params.indices = call.view<3>("indices", inputs.indices);
  params.extra_k = call.view<4>("extra_k", inputs.extra_k);
  params.extra_indices = call.view<3>("extra_indices", inputs.extra_indices);
  params.block_table = call.view<2>("block_table", inputs.block_table);
  const std::array<int64_t, 2> lists{params.q.size[0], inputs.block_table ? 1 : params.q.size[1]};
  if (inputs.lengths) params.lengths = call.broadcast_view<2>("lengths", *inputs.lengths, lists);
  if (inputs.extra_lengths)
    params.extra_lengths = call.broadcast_view<2>("extra_lengths", *inputs.extra_lengths, lists);
  if (inputs.scale) params.scale = static_cast<float>(*inputs.scale);
  params.is_paged = inputs.is_paged;
  params.causal = inputs.causal;
}

}  // namespace hipattn::ops
