// How attention's tensors lie in memory, and SDPA's [..., H, S, D] as the private ops' [..., S, H, D].
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/as_strided_native.h>

#include <algorithm>
#include <utility>

#include "host/common/checks.h"
#include "torch/common/dispatch.h"

namespace hipattn::ops {

// `tensor.transpose(-3, -2)`. Unless `tracked`, it may have no link to `tensor` but its storage.
inline at::Tensor swap_heads(const at::Tensor& tensor, bool tracked) {
  if (tracked || !is_plain(tensor)) return tensor.transpose(-3, -2);
  at::DimVector sizes(tensor.sizes()), strides(tensor.strides());
  const int64_t first = c10::maybe_wrap_dim(-3, tensor.dim());
  std::swap(sizes[first], sizes[first + 1]);
  std::swap(strides[first], strides[first + 1]);
  // torch's own kernel of as_strided, called directly because a dispatch costs more than the view.
  return at::native::as_strided_tensorimpl(tensor, sizes, strides);
}

// False also where it depends on data, and so can't be guarded on.
inline bool is_known_true(const c10::SymBool& condition) {
#ifdef TORCH_GUARD_OR_FALSE
  return TORCH_GUARD_OR_FALSE(condition);
#else
  return TORCH_GUARD_SIZE_OBLIVIOUS(condition);  // torch 2.7
#endif
}

// An order lists a tensor's dimensions but the last as they lie in memory, outermost first. A dimension whose
// stride says nothing keeps its place.
inline at::DimVector memory_order(const at::Tensor& tensor) {
  const c10::SymIntArrayRef sizes = tensor.sym_sizes(), strides = tensor.sym_strides();
  at::DimVector order, places;
  for (int64_t dim = 0; dim < tensor.dim() - 1; ++dim) {
    order.push_back(dim);
    if (!is_known_true(sizes[dim].sym_le(1)) && !is_known_true(strides[dim].sym_eq(0))) places.push_back(dim);
  }
  for (auto outer = places.begin(); outer != places.end(); ++outer) {
    for (auto inner = outer + 1; inner != places.end(); ++inner) {
      if (is_known_true(strides[order[*outer]].sym_lt(strides[order[*inner]])))
        std::swap(order[*outer], order[*inner]);
    }
  }
  return order;
}

// Dense strides, with the last dimension innermost and the others in `order`, outermost first.
inline at::DimVector strides_in_order(at::IntArrayRef size, at::IntArrayRef order) {
  bool is_permutation = order.size() + 1 == size.size();
  for (size_t dim = 0; dim < order.size(); ++dim)
    is_permutation &= std::count(order.begin(), order.end(), static_cast<int64_t>(dim)) == 1;
  host::require(is_permutation, "an order must name each dimension but the last, but is ", order);

  at::DimVector strides(size.size(), 1);
  int64_t stride = std::max<int64_t>(size.back(), 1);
  for (auto dim = order.rbegin(); dim != order.rend(); ++dim) {
    strides[*dim] = stride;
    stride *= std::max<int64_t>(size[*dim], 1);
  }
  return strides;
}

}  // namespace hipattn::ops
