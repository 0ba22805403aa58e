#include <string>

#include "hip/arch/runtime_api.h"
#include "hipattn/error.h"
#include "support/backend.h"

namespace hipattn::test {
namespace {

void check(runtime::Status status, const char* action) {
  if (status == runtime::kSuccess) return;
  throw DeviceError(std::string(action) + " failed: " + runtime::describe(status));
}

void copy(void* to, const void* from, size_t bytes, HIPATTN_RUNTIME(MemcpyKind) kind) {
  check(HIPATTN_RUNTIME(DeviceSynchronize)(), "a kernel");
  check(HIPATTN_RUNTIME(Memcpy)(to, from, bytes, kind), "a copy");
}

}  // namespace

Queue& test_queue() {
  static GpuQueue queue(0, nullptr);
  return queue;
}

void* allocate_on_device(size_t bytes) {
  void* memory = nullptr;
  check(HIPATTN_RUNTIME(Malloc)(&memory, bytes), "an allocation");
  return memory;
}

void free_on_device(void* memory, size_t /*bytes*/) noexcept {
  static_cast<void>(HIPATTN_RUNTIME(Free)(memory));
}

void copy_to_device(void* to, const void* from, size_t bytes) {
  copy(to, from, bytes, HIPATTN_RUNTIME(MemcpyHostToDevice));
}

void copy_to_host(void* to, const void* from, size_t bytes) {
  copy(to, from, bytes, HIPATTN_RUNTIME(MemcpyDeviceToHost));
}

}  // namespace hipattn::test
