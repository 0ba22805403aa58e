// Presents tensors with several batch dimensions to kernels that know one, without a copy.
#pragma once

#include <c10/util/accumulate.h>
#include <c10/util/strides.h>

#include <algorithm>
#include <vector>

#include "torch/common/call.h"

namespace hipattn::ops {

class BatchSlices {
 public:
  BatchSlices(const Call& call, at::IntArrayRef batch) : call_(call), batch_(batch) {}

  bool has_one_dimension() const { return batch_.size() == 1; }

  // Gives `view` the shape of the whole merged batch, which is enough for a plan. `for_each` then moves it.
  template <int Rank>
  void bind(const char* name, const at::Tensor& tensor, TensorView<Rank>& view) {
    if (has_one_dimension()) {
      view = call_.view<Rank>(name, tensor);
      return;
    }
    const size_t dims = batch_.size();
    host::require(tensor.sizes().size() == dims + Rank - 1 && tensor.sizes().slice(0, dims) == batch_, name,
                  " must have the batch dimensions ", batch_, ", but has shape ", tensor.sizes());
    const int64_t total = c10::multiply_integers(batch_);
    at::DimVector last_sizes(tensor.sizes().slice(dims - 1));
    if (total == 0) last_sizes[0] = 0;  // there is no storage to view
    view = call_.view<Rank>(name, tensor.as_strided(last_sizes, tensor.strides().slice(dims - 1)));
    view.size[0] = total;
    bound_.push_back({static_cast<char*>(view.data), element_bytes(view.dtype),
                      at::DimVector(tensor.strides().slice(0, dims)), &view.data, view.size.data(),
                      view.stride.data()});
  }

  template <int Rank>
  void bind(const char* name, const OptionalTensor& tensor, std::optional<TensorView<Rank>>& view) {
    if (tensor) bind(name, *tensor, view.emplace());
  }

  // Calls `launch(first, step)` with the views on each slice in turn. A slice spans as many dimensions as
  // merge, and its entry i is entry first + i * step of the flattened batch.
  template <class Function>
  void for_each(Function launch) const {
    const int64_t total = c10::multiply_integers(batch_);
    if (has_one_dimension() || total == 0) return launch(0, 1);
    Run best;
    for (int dim = 0; dim < static_cast<int>(batch_.size()); ++dim) {
      if (const Run run = run_ending_at(dim); batch_[dim] > 1 && run.size > best.size) best = run;
    }
    const at::DimVector flattened = c10::contiguous_strides(batch_);
    for (int64_t slice = 0; slice < total / best.size; ++slice) {
      for (const Bound& tensor : bound_) {
        *tensor.data = tensor.start + offset_of(slice, best, tensor.strides) * tensor.element_bytes;
        *tensor.size = best.size;
        *tensor.stride = tensor.strides[best.last];
      }
      launch(offset_of(slice, best, flattened), flattened[best.last]);
    }
  }

 private:
  struct Bound {
    char* start;
    int element_bytes;
    at::DimVector strides;
    // The view's fields.
    void** data;
    int64_t* size;
    int64_t* stride;
  };

  // Neighbouring dimensions that act as one in every tensor.
  struct Run {
    int first = 0;
    int last = 0;
    int64_t size = 1;
  };

  Run run_ending_at(int last) const {
    Run run{last, last, batch_[last]};
    const auto continues = [&](const Bound& tensor) {
      return batch_[run.first - 1] == 1 || tensor.strides[run.first - 1] == tensor.strides[last] * run.size;
    };
    while (run.first > 0 && std::all_of(bound_.begin(), bound_.end(), continues)) {
      run.size *= batch_[--run.first];
    }
    return run;
  }

  int64_t offset_of(int64_t slice, const Run& run, at::IntArrayRef strides) const {
    int64_t offset = 0;
    for (int dim = static_cast<int>(batch_.size()) - 1; dim >= 0; --dim) {
      if (dim >= run.first && dim <= run.last) continue;
      offset += slice % batch_[dim] * strides[dim];
      slice /= batch_[dim];
    }
    return offset;
  }

  const Call& call_;
  at::IntArrayRef batch_;
  std::vector<Bound> bound_;
};

}  // namespace hipattn::ops
