// GpuQueue's ROCm side, which needs no GPU to be tested this far.
#include "hip/runtime/gpu_queue.hip"

#include <doctest/doctest.h>

#include "host/common/checks.h"

namespace hipattn::test {
namespace {

using doctest::Contains;

enum Gpu { kMi250, kMi355, kRadeon, kIntegrated, kMi250WithXnack, kAbsent };

struct Machine {
  Machine() {
    constexpr size_t kKiB = 1024;
    stand_in = {};
    stand_in.devices = {{"gfx90a:sramecc+:xnack-", 64, 110, 64 * kKiB},
                        {"gfx950:sramecc+:xnack-", 64, 256, 160 * kKiB},
                        {"gfx1031", 64, 20, 64 * kKiB},  // as with GPU_ENABLE_WAVE32_MODE=0 on Windows
                        {"gfx1036", 32, 1, 64 * kKiB},
                        {"gfx90a:sramecc+:xnack+", 64, 110, 64 * kKiB}};
    const KernelId& id = launch.kernel;
    kernels::register_kernel(id.body, id.dtype, id.path, id.size, id.variant, &stand_in);
  }

  void run(int index, void* stream = nullptr) const { GpuQueue(index, stream).launch(launch, &launch); }

  Launch launch{{"", "Probe"}, 1, 256, 0};
};

TEST_CASE_FIXTURE(Machine, "each GPU is described by its name, without the features") {
  const Device mi250 = GpuQueue(kMi250, nullptr).device();
  CHECK(mi250.target == "gfx90a");
  CHECK(mi250.family == Family::cdna2);
  CHECK(mi250.compute_units == 110);
  CHECK(mi250.has_rocwmma);
  CHECK_FALSE(GpuQueue(kMi355, nullptr).device().has_rocwmma);
}

TEST_CASE_FIXTURE(Machine, "the wave size is the compiled code's, whatever the runtime reports") {
  CHECK(wave_size(GpuQueue(kRadeon, nullptr).device().family) == 32);
}

TEST_CASE_FIXTURE(Machine, "a GPU that the build can't serve is refused, and the others still run") {
  CHECK_THROWS_WITH_AS(run(kIntegrated), Contains("this GPU is gfx1036"), DeviceError);
  CHECK_THROWS_WITH_AS(run(kMi250WithXnack), Contains("PYTORCH_ROCM_ARCH=\"gfx950;gfx1031;gfx90a\""),
                       DeviceError);
  CHECK_THROWS_WITH_AS(run(kAbsent), "can't query GPU 5: invalid device ordinal", DeviceError);
  CHECK(hipGetLastError() == hipSuccess);
  run(kMi250);
  CHECK(stand_in.launches.size() == 1);
}

TEST_CASE_FIXTURE(Machine,
                  "slices of under 2^32 threads cover the largest grid once, on the queue's stream") {
  for (const int threads : {64, 192, 256, 1024}) {
    for (const int64_t blocks : {int64_t{0}, (int64_t{1} << 32) / threads, host::kMaxCount}) {
      stand_in.launches.clear();
      launch.threads = threads;
      launch.workgroups = blocks;
      run(kMi250, this);
      int64_t covered = 0;
      for (const StandInHip::Launch& slice : stand_in.launches) {
        REQUIRE(slice.first_workgroup == covered);
        REQUIRE(static_cast<void*>(slice.stream) == this);
        covered += slice.blocks;
      }
      CHECK(covered == blocks);
    }
  }
}

TEST_CASE_FIXTURE(Machine, "a failed launch names its kernel, and leaves no error for the next caller") {
  launch.lds_bytes = lds_limit(Family::cdna4);
  CHECK_THROWS_WITH_AS(run(kMi250), "launching Probe<f32, scalar, 0, 0> failed: invalid argument",
                       DeviceError);
  CHECK(hipGetLastError() == hipSuccess);
  run(stand_in.current = kMi355);
  CHECK(stand_in.launches.size() == 1);
}

TEST_CASE_FIXTURE(Machine, "an earlier caller's error is neither blamed on a launch nor hidden by it") {
  stand_in.last_error = hipErrorInvalidValue;
  run(kMi250);
  CHECK(hipGetLastError() == hipErrorInvalidValue);
}

TEST_CASE_FIXTURE(Machine, "a queue refuses to launch on another GPU than its own") {
  CHECK_THROWS_WITH_AS(run(kRadeon), "this queue is for GPU 2, but the thread's current GPU is 0",
                       DeviceError);
  CHECK(stand_in.launches.empty());
}

TEST_CASE_FIXTURE(Machine, "code that fails to load is traced to a GPU that the build lacks") {
  stand_in.has_loaded_code = false;
  CHECK_THROWS_WITH_AS(run(kMi250), Contains("no code for GPU 3, which is gfx1036"), DeviceError);
  stand_in.devices.resize(kIntegrated);
  CHECK_THROWS_WITH_AS(run(kMi250), "launching Probe<f32, scalar, 0, 0> failed: invalid device function",
                       DeviceError);
}

TEST_CASE_FIXTURE(Machine, "preparing finds a missing kernel, and launches nothing") {
  GpuQueue queue(kMi250, nullptr);
  queue.prepare(launch);
  launch.kernel.size = 7;
  CHECK_THROWS_WITH_AS(queue.prepare(launch), Contains("lacks the kernel Probe<f32, scalar, 7, 0>"),
                       DeviceError);
  CHECK(stand_in.launches.empty());
}

}  // namespace
}  // namespace hipattn::test
