// The few runtime calls that the host needs, under one name for HIP and CUDA.
#pragma once

#include <algorithm>
#include <cstddef>
#include <string>

#include "hip/arch/target.h"
#include "hipattn/queue.h"

#if HIPATTN_NVIDIA
#include <cuda.h>
#define HIPATTN_RUNTIME(name) cuda##name
#else
#define HIPATTN_RUNTIME(name) hip##name
#endif

namespace hipattn::runtime {

using Status = HIPATTN_RUNTIME(Error_t);
inline constexpr Status kSuccess = HIPATTN_RUNTIME(Success);

struct Properties {
  std::string target;  // with any feature suffixes
  std::string model;
  int compute_units = 0;
};

// Also clears the error, which would otherwise be blamed on the caller's next launch.
inline std::string describe(Status status) {
  static_cast<void>(HIPATTN_RUNTIME(GetLastError)());
  return HIPATTN_RUNTIME(GetErrorString)(status);
}

inline Status current_device(int& index) { return HIPATTN_RUNTIME(GetDevice)(&index); }
inline Status count_devices(int& count) { return HIPATTN_RUNTIME(GetDeviceCount)(&count); }

// Some HIP releases load a file's code for no GPU when it has none for one of them, such as an integrated
// one.
inline bool may_be_another_gpus_fault([[maybe_unused]] Status status) {
#if HIPATTN_NVIDIA
  return false;
#else
  return status == hipErrorInvalidDeviceFunction || status == hipErrorNoBinaryForGpu ||
         status == hipErrorInvalidImage;
#endif
}

inline Status query(int index, Properties& result) {
#if HIPATTN_NVIDIA
  cudaDeviceProp properties{};
  const Status status = cudaGetDeviceProperties(&properties, index);
  result.target = "sm_" + std::to_string(10 * properties.major + properties.minor);
#else
  hipDeviceProp_t properties{};
  const Status status = hipGetDeviceProperties(&properties, index);
  result.target = properties.gcnArchName;
#endif
  result.model = properties.name;
  result.compute_units = properties.multiProcessorCount;
  return status;
}

// CUDA gives a kernel more than 48 KiB only on request, once for each device.
inline Status allow_lds([[maybe_unused]] const void* kernel, [[maybe_unused]] int bytes) {
#if HIPATTN_NVIDIA
  return cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
#else
  return kSuccess;
#endif
}

#if HIPATTN_NVIDIA && CUDART_VERSION >= 12000

// Looked up, so that the library need not link against the driver.
inline void* driver_function(const char* name) {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  const Status status = cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault);
#else
  const Status status = cudaGetDriverEntryPoint(name, &function, cudaEnableDefault);
#endif
  if (status != kSuccess) describe(status);
  return function;
}

inline bool map_boxes(const detail::Boxes& boxes, void* map) {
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

#else

inline bool map_boxes(const detail::Boxes& /*boxes*/, void* /*map*/) { return false; }

#endif

inline Status launch(const void* kernel, unsigned blocks, unsigned threads, void** arguments,
                     size_t lds_bytes, void* stream, [[maybe_unused]] bool starts_early) {
#if HIPATTN_NVIDIA && CUDART_VERSION >= 12030
  static const bool graphs_can_start_early = [] {
    int version = 0;
    return cudaDriverGetVersion(&version) == kSuccess && version >= 12030;
  }();
  if (starts_early && graphs_can_start_early) {
    cudaLaunchAttribute overlap{};
    overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    overlap.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config{
        dim3(blocks), dim3(threads), lds_bytes, static_cast<cudaStream_t>(stream), &overlap, 1};
    return cudaLaunchKernelExC(&config, kernel, arguments);
  }
#endif
  return HIPATTN_RUNTIME(LaunchKernel)(kernel, dim3(blocks), dim3(threads), arguments, lds_bytes,
                                       static_cast<HIPATTN_RUNTIME(Stream_t)>(stream));
}

}  // namespace hipattn::runtime
