// Replaces the GPU queue in a library with no GPU code, so that one program links against every back end.
#include <tuple>

#include "hipattn/queue.h"

namespace hipattn {
namespace {

[[noreturn]] void refuse() {
  throw DeviceError("this build of hipattn has no GPU code: set HIPATTN_BACKEND to rocm or cuda");
}

}  // namespace

GpuQueue::GpuQueue(int index, void* stream) : index_(index), stream_(stream), device_(nullptr) {
  std::ignore = std::tie(index_, stream_);  // clang warns of fields that nothing reads
  refuse();
}

void GpuQueue::prepare(const Launch& /*launch*/) { refuse(); }

void GpuQueue::launch(const Launch& /*launch*/, const void* /*args*/) { refuse(); }

std::vector<std::string> built_targets() { return {}; }

}  // namespace hipattn
