// The part of HIP that GpuQueue calls. It records launches, and refuses those that AMD's runtime (clr) does.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)

enum hipError_t {
  hipSuccess,
  hipErrorInvalidValue,
  hipErrorInvalidConfiguration,
  hipErrorInvalidDevice,
  hipErrorInvalidDeviceFunction,
  hipErrorInvalidImage,
  hipErrorNoBinaryForGpu
};
using hipStream_t = struct Stream*;

struct dim3 {
  explicit dim3(unsigned count) : x(count) {}
  unsigned x;
};

struct hipDeviceProp_t {
  const char* gcnArchName;
  int warpSize, multiProcessorCount;
  size_t sharedMemPerBlock;
  const char* name = "Stand-in";
};

struct StandInHip {
  struct Launch {
    unsigned first_workgroup, blocks;
    hipStream_t stream;
  };

  std::vector<hipDeviceProp_t> devices;
  int current = 0;
  bool has_loaded_code = true;
  hipError_t last_error = hipSuccess;
  std::vector<Launch> launches;

  // As from ROCm 7, an error stays until it is asked for.
  hipError_t fail(hipError_t error) { return last_error = error; }
};

inline StandInHip stand_in;

inline hipError_t hipGetLastError() { return std::exchange(stand_in.last_error, hipSuccess); }

inline const char* hipGetErrorString(hipError_t error) {
  constexpr const char* kWords[] = {"no error", "invalid argument", "invalid configuration argument",
                                    "invalid device ordinal", "invalid device function"};
  return kWords[error];
}

inline hipError_t hipGetDevice(int* index) {
  *index = stand_in.current;
  return hipSuccess;
}

inline hipError_t hipGetDeviceCount(int* count) {
  *count = static_cast<int>(stand_in.devices.size());
  return hipSuccess;
}

inline hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int index) {
  if (static_cast<size_t>(index) >= stand_in.devices.size()) {
    properties->gcnArchName = "";
    return stand_in.fail(hipErrorInvalidDevice);
  }
  *properties = stand_in.devices[index];
  return hipSuccess;
}

inline hipError_t hipLaunchKernel(const void* /*kernel*/, dim3 grid, dim3 block, void** arguments,
                                  size_t lds_bytes, hipStream_t stream) {
  if (!stand_in.has_loaded_code) return stand_in.fail(hipErrorInvalidDeviceFunction);
  if (uint64_t{grid.x} * block.x > UINT32_MAX) return stand_in.fail(hipErrorInvalidConfiguration);
  if (grid.x == 0 || lds_bytes > stand_in.devices[stand_in.current].sharedMemPerBlock) {
    return stand_in.fail(hipErrorInvalidValue);
  }
  stand_in.launches.push_back({*static_cast<unsigned*>(arguments[1]), grid.x, stream});
  return hipSuccess;
}
