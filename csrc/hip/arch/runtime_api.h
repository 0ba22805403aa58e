// The few runtime calls that the host needs, under one name for HIP and CUDA.
#pragma once

#include <cstddef>
#include <string>

#include "hip/arch/target.h"

#if HIPATTN_NVIDIA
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

inline Status launch(const void* kernel, unsigned workgroups, unsigned threads, void** arguments,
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
        dim3(workgroups), dim3(threads), lds_bytes, static_cast<cudaStream_t>(stream), &overlap, 1};
    return cudaLaunchKernelExC(&config, kernel, arguments);
  }
#endif
  return HIPATTN_RUNTIME(LaunchKernel)(kernel, dim3(workgroups), dim3(threads), arguments, lds_bytes,
                                       static_cast<HIPATTN_RUNTIME(Stream_t)>(stream));
}

}  // namespace hipattn::runtime
