// Launches registered kernels on a HIP or CUDA stream.
#include <algorithm>
#include <map>
#include <mutex>
#include <string_view>
#include <tuple>

#include "hip/arch/runtime_api.h"
#include "hip/runtime/kernel_set.h"
#include "hipattn/error.h"
#include "hipattn/queue.h"
#include "hipattn_build_config.h"
#include "host/common/built_targets.h"
#include "host/common/specialization.h"

namespace hipattn {
namespace {

using KernelKey = std::tuple<int, int, DType, KernelPath, std::string_view>;

struct Kernel {
  const void* function = nullptr;
  std::map<int, int> allowed_lds;  // by device index
};

// Kernels are added only while the library loads, so finding one takes no lock.
std::map<KernelKey, Kernel>& registry() {
  static std::map<KernelKey, Kernel> kernels;
  return kernels;
}

std::string advice_on_other_gpus() {
  int count = 0;
  if (runtime::count_devices(count) != runtime::kSuccess) return "";
  for (int index = 0; index < count; ++index) {
    runtime::Properties other;
    if (runtime::query(index, other) != runtime::kSuccess || host::runs_on(built_targets(), other.target))
      continue;
    return ". This build has no code for GPU " + std::to_string(index) + ", which is " + other.target +
           ", and HIP may then load none for the others. Hide it with HIP_VISIBLE_DEVICES, or add it to "
           "PYTORCH_ROCM_ARCH and reinstall.";
  }
  return "";
}

void check(runtime::Status status, const char* action, const KernelId& kernel) {
  if (status == runtime::kSuccess) return;
  const std::string advice = runtime::may_be_another_gpus_fault(status) ? advice_on_other_gpus() : "";
  throw DeviceError(std::string(action) + " " + name_of(kernel) + " failed: " + runtime::describe(status) +
                    advice);
}

Device query_device(int index) {
  runtime::Properties properties;
  if (const runtime::Status status = runtime::query(index, properties); status != runtime::kSuccess) {
    throw DeviceError("can't query GPU " + std::to_string(index) + ": " + runtime::describe(status));
  }
  host::require_code_for(built_targets(), properties.target);
  Device device = describe_device(properties.target, properties.compute_units);
  device.model = properties.model;
  device.has_rocwmma = host::runs_on(host::split_targets(HIPATTN_ROCWMMA_TARGETS), properties.target);
  const std::vector<std::string> built = built_targets();
  // PTX for an earlier target would hold none of the specialized code.
  device.is_specialized = device.target == host::specialized_target &&
                          std::any_of(built.begin(), built.end(), [&](const std::string& target) {
                            return target.rfind(device.target, 0) == 0;
                          });
  return device;
}

const Device& device_at(int index) {
  static std::mutex mutex;
  static std::map<int, Device> devices;
  const std::lock_guard<std::mutex> lock(mutex);
  const auto known = devices.find(index);
  return known != devices.end() ? known->second : devices.emplace(index, query_device(index)).first->second;
}

void allow_lds(Kernel& kernel, int index, const Launch& launch) {
  static std::mutex mutex;
  const std::lock_guard<std::mutex> lock(mutex);
  int& allowed = kernel.allowed_lds[index];
  if (allowed >= launch.lds_bytes) return;
  check(runtime::allow_lds(kernel.function, launch.lds_bytes), "reserving LDS for", launch.kernel);
  allowed = launch.lds_bytes;
}

const void* ready_function(int index, const Launch& launch) {
  const KernelId& id = launch.kernel;
  // The null stream is the current device's, which could be of another family than the plan is for.
  int current = 0;
  check(runtime::current_device(current), "finding the GPU for", id);
  if (current != index) {
    throw DeviceError("this queue is for GPU " + std::to_string(index) +
                      ", but the thread's current GPU is " + std::to_string(current));
  }
  const auto found = registry().find({id.size, id.variant, id.dtype, id.path, id.body});
  if (found == registry().end()) throw DeviceError("this build lacks the kernel " + name_of(id));
  allow_lds(found->second, index, launch);
  return found->second.function;
}

}  // namespace

void kernels::register_kernel(const char* body, DType dtype, KernelPath path, int size, int variant,
                              const void* function) noexcept {
  registry()[{size, variant, dtype, path, body}].function = function;
}

std::vector<std::string> built_targets() { return host::split_targets(HIPATTN_TARGETS); }

GpuQueue::GpuQueue(int index, void* stream) : index_(index), stream_(stream), device_(&device_at(index)) {}

void GpuQueue::prepare(const Launch& launch) {
  if (launch.workgroups > 0) ready_function(index_, launch);
}

void GpuQueue::launch(const Launch& launch, const void* args) {
  if (launch.workgroups == 0) return;
  const void* function = ready_function(index_, launch);

  // HIP takes fewer than 2^32 threads in a launch.
  const int64_t slice = ((int64_t{1} << 32) - 1) / launch.threads;
  for (int64_t first = 0; first < launch.workgroups; first += slice) {
    auto first_workgroup = static_cast<unsigned>(first);
    void* arguments[] = {const_cast<void*>(args), &first_workgroup};
    const auto workgroups = static_cast<unsigned>(std::min(slice, launch.workgroups - first));
    check(runtime::launch(function, workgroups, launch.threads, arguments, launch.lds_bytes, stream_,
                          launch.starts_early),
          "launching", launch.kernel);
  }
}

}  // namespace hipattn
