// The one call to NVIDIA's driver, which the plans' tests replace.
#include <cuda.h>
#include <cuda_runtime.h>

#include <algorithm>

#include "hopper/attention/tensor_maps.h"

namespace hipattn::host {
namespace {

// Looked up, so that the library need not link against the driver.
void* driver_function(const char* name) {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  const cudaError_t status = cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault);
#else
  const cudaError_t status = cudaGetDriverEntryPoint(name, &function, cudaEnableDefault);
#endif
  if (status != cudaSuccess) cudaGetLastError();  // or the caller's next launch would be blamed
  return function;
}

}  // namespace

bool encode_tensor_map(const TensorBoxes& boxes, void* map) {
  static const auto encode =
      reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(driver_function("cuTensorMapEncodeTiled"));
  cuuint64_t size[4], strides[3];
  cuuint32_t box[4];
  const cuuint32_t steps[4] = {1, 1, 1, 1};
  std::copy(boxes.size.begin(), boxes.size.end(), size);
  std::copy(boxes.stride_bytes.begin(), boxes.stride_bytes.end(), strides);
  std::copy(boxes.box.begin(), boxes.box.end(), box);
  return encode != nullptr &&
         encode(static_cast<CUtensorMap*>(map), CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, boxes.data, size, strides,
                box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

}  // namespace hipattn::host
