// Between SDPA's [..., H, S, D] and the private ops' [..., S, H, D].
#pragma once

#include <ATen/core/Tensor.h>

#include <utility>

#include "torch/common/dispatch.h"

namespace hipattn::ops {

// `tensor.transpose(-3, -2)`. Unless `tracked`, it may have no link to `tensor` but its storage.
inline at::Tensor swap_heads(const at::Tensor& tensor, bool tracked) {
  if (tracked || !is_plain(tensor)) return tensor.transpose(-3, -2);
  at::DimVector sizes(tensor.sizes()), strides(tensor.strides());
  const int64_t first = c10::maybe_wrap_dim(-3, tensor.dim());
  std::swap(sizes[first], sizes[first + 1]);
  std::swap(strides[first], strides[first + 1]);
  at::Tensor view = at::detail::make_tensor<c10::TensorImpl>(
      c10::TensorImpl::VIEW, c10::Storage(tensor.storage()), tensor.key_set(), tensor.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, tensor.storage_offset());
  return view;
}

}  // namespace hipattn::ops
