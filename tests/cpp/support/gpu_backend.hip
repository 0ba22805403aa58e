#include <string>

#include "hip/arch/target.h"
#include "hipattn/error.h"
#include "support/backend.h"

#if HIPATTN_NVIDIA
#define GPU_API(name) cuda##name
#else
#define GPU_API(name) hip##name
#endif

namespace hipattn::test {
namespace {

void check(GPU_API(Error_t) status, const char* action) {
  if (status == GPU_API(Success)) return;
  throw DeviceError(std::string(action) + " failed: " + GPU_API(GetErrorString)(status));
}

void copy(void* to, const void* from, size_t bytes, GPU_API(MemcpyKind) kind) {
  check(GPU_API(DeviceSynchronize)(), "a kernel");
  check(GPU_API(Memcpy)(to, from, bytes, kind), "a copy");
}

}  // namespace

Queue& test_queue() {
  static GpuQueue queue(0, nullptr);
  return queue;
}

void* allocate_on_device(size_t bytes) {
  void* memory = nullptr;
  check(GPU_API(Malloc)(&memory, bytes), "an allocation");
  return memory;
}

void free_on_device(void* memory, size_t /*bytes*/) noexcept { static_cast<void>(GPU_API(Free)(memory)); }

void copy_to_device(void* to, const void* from, size_t bytes) {
  copy(to, from, bytes, GPU_API(MemcpyHostToDevice));
}

void copy_to_host(void* to, const void* from, size_t bytes) {
  copy(to, from, bytes, GPU_API(MemcpyDeviceToHost));
}

}  // namespace hipattn::test
