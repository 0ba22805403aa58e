#include "torch/common/call.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>

#include <cstring>

#include "hipattn_build_config.h"
#include "torch/common/saved_tuning.h"

#if HIPATTN_WITH_GPU
// Exported by torch's CUDA and ROCm builds alike, so that none of their headers is needed.
extern "C" C10_IMPORT int32_t aoti_torch_get_current_cuda_stream(int32_t, void**);
#endif

namespace hipattn::ops {

std::ostream& operator<<(std::ostream& stream, TypeName name) {
  return stream << c10::getDtypeNames(name.type).first;
}

void require_strided(const char* name, const at::Tensor& tensor) {
  host::require(tensor.defined(), name, " must be a tensor, but is None");
  host::require(!tensor.is_nested(), name, " must be a strided tensor, but is nested");
  const at::Layout layout = tensor.layout();
  host::require(layout == at::kStrided, name, " must be a strided tensor, but has the layout ", layout);
}

void require_same_device(const char* name, const at::Tensor& tensor, const char* first_name,
                         const at::Tensor& first) {
  require_strided(name, tensor);
  host::require(tensor.device() == first.device(), name, " must be on ", first_name, "'s device, ",
                first.device(), ", but is on ", tensor.device());
}

host::Operand<TorchApi> TorchApi::operand(const char* name, const at::Tensor& tensor) const {
  require_same_device(name, tensor, first_name, first);
  const c10::SymIntArrayRef sizes = tensor.sym_sizes(), strides = tensor.sym_strides();
  return {name, true, TypeName(tensor.scalar_type()), host::Shape(sizes.data(), sizes.size()),
          host::Shape(strides.data(), strides.size())};
}

Call::Call(const char* op, const char* first_name, const at::Tensor& first)
    : op_(op), first_name_(first_name), first_(first) {
  const std::optional<Device>& trial = thread_state().trial;
  if (!first.is_cuda()) {
    queue_ = thread_state().emulator.get();
    host::require(first.is_cpu() && queue_ != nullptr, first_name, " is on ", first.device(), ", but ", op,
                  " was given GPU tensors: all must be on one device");
    device_ = trial ? &*trial : &with_saved_tuning(queue_->device(), std::nullopt);
    return;
  }
#if HIPATTN_WITH_GPU
  guard_.reset_device(first.device());
  const int index = static_cast<int>(first.get_device());
  void* stream = nullptr;
  if (aoti_torch_get_current_cuda_stream(index, &stream) != 0) {
    throw DeviceError(host::join("torch gave no current stream for ", first.device()));
  }
  queue_ = &gpu_queue_.emplace(index, stream);
  device_ = trial ? &*trial : &with_saved_tuning(queue_->device(), index);
#else
  throw DeviceError(host::join(op, " was given a tensor on ", first.device(),
                               ", but hipattn was built without GPU code (" HIPATTN_CPU_REASON
                               "). Reinstall it with the GPU visible, or with PYTORCH_ROCM_ARCH or "
                               "TORCH_CUDA_ARCH_LIST set."));
#endif
}

at::Tensor Call::output(at::IntArrayRef size, at::ScalarType type) const {
  return poisoned(at::empty(size, first_.options().dtype(type)));
}

at::Tensor Call::output(at::IntArrayRef size, at::IntArrayRef stride, at::ScalarType type) const {
  return poisoned(at::empty_strided(size, stride, first_.options().dtype(type)));
}

at::Tensor Call::poisoned(at::Tensor output) const {
  if (!gpu_queue_ && !explaining() && output.numel() > 0) {
    // Repeated, these bytes are an int32 that no op writes, and a NaN of every float type.
    std::memset(output.mutable_data_ptr(), output.scalar_type() == at::kInt ? 0x80 : 0xFF,
                output.storage().nbytes());
  }
  return output;
}

void* Call::data_of(const char* name, const at::Tensor& tensor) const {
  require_same_device(name, tensor, first_name_, first_);
  // Libraries that shard weights free their storage, and a kernel takes a null tensor for an absent one.
  host::require(tensor.numel() == 0 || tensor.storage().nbytes() > 0, name,
                " has elements, but its storage has been freed");
  const void* data = tensor.const_data_ptr();
  host::require((reinterpret_cast<uintptr_t>(data) & (tensor.itemsize() - 1)) == 0, name,
                " must start on a multiple of its element size, but starts at ", data);
  return const_cast<void*>(data);
}

DType Call::dtype_of(const char* name, const at::Tensor& tensor) {
  const auto& types = TypeName::kScalarTypes;
  const auto* found = std::find(std::begin(types), std::end(types), tensor.scalar_type());
  host::require(found != std::end(types), name, " is ", TypeName(tensor.scalar_type()),
                ", but the kernels take float16, bfloat16 and float32");
  return static_cast<DType>(found - types);
}

void Call::broadcast_strides(const char* name, const at::Tensor& tensor, at::IntArrayRef size,
                             int64_t* stride) {
  const int64_t missing = static_cast<int64_t>(size.size()) - tensor.dim();
  bool fits = missing >= 0;
  for (int64_t dim = 0; fits && dim < tensor.dim(); ++dim) {
    fits = tensor.size(dim) == 1 || tensor.size(dim) == size[missing + dim];
    stride[missing + dim] = tensor.size(dim) == 1 ? 0 : tensor.stride(dim);
  }
  host::require(fits, name, " must broadcast to ", size, ", but has shape ", tensor.sizes());
}

}  // namespace hipattn::ops
