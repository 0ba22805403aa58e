// Which family a target has, and whether a build's code runs on it.
#include <doctest/doctest.h>

#include "hipattn/device.h"
#include "hipattn/error.h"
#include "host/common/built_targets.h"
#include "host/common/xcds.h"

namespace hipattn::test {
namespace {

bool runs(const char* built, const char* device) { return host::runs_on(host::split_targets(built), device); }

TEST_CASE("targets: a family lists exact targets, and the rest are scalar at their own wave size") {
  CHECK(describe_device("gfx90a:sramecc+:xnack-", 1).target == "gfx90a");
  CHECK(describe_device("gfx90a:sramecc+:xnack-", 1).family == Family::cdna2);
  CHECK(describe_device("gfx1152", 1).family == Family::rdna3);
  CHECK(describe_device("gfx1200", 1).family == Family::rdna4);
  CHECK(describe_device("gfx1250", 1).family == Family::scalar32);
  CHECK(describe_device("gfx1036", 1).family == Family::scalar32);
  CHECK(describe_device("gfx908", 1).family == Family::scalar64);
  CHECK(describe_device("sm_86", 1).family == Family::nvidia);
}

TEST_CASE("targets: the compute units tell the dies of a GPU or a partition") {
  const auto dies = [](const char* target, int units) {
    return host::xcd_count(describe_device(target, units));
  };
  CHECK(dies("gfx942", 304) == 8);
  CHECK(dies("gfx942", 228) == 6);
  CHECK(dies("gfx942", 80) == 4);
  CHECK(dies("gfx942", 38) == 1);
  CHECK(dies("gfx950", 256) == 8);
  CHECK(dies("gfx950", 64) == 2);
  CHECK(dies("gfx942", 7) == 8);
  CHECK(dies("gfx90a", 304) == 1);
}

TEST_CASE("targets: AMD code runs on its own target, if the features that it names agree") {
  CHECK(runs("gfx942;gfx1151", "gfx1151"));
  CHECK(runs("gfx90a", "gfx90a:sramecc+:xnack-"));
  CHECK(runs("gfx90a:xnack-", "gfx90a:sramecc+:xnack-"));
  CHECK_FALSE(runs("gfx90a:xnack+", "gfx90a:sramecc+:xnack-"));
  CHECK_FALSE(runs("gfx1100", "gfx1101"));
  CHECK_FALSE(runs("", "gfx942"));
}

TEST_CASE("targets: NVIDIA code runs on later minor versions, and PTX on all later ones") {
  CHECK(runs("sm_80", "sm_89"));
  CHECK(runs("sm_80+PTX", "sm_120"));
  CHECK_FALSE(runs("sm_80", "sm_90"));
  CHECK_FALSE(runs("sm_90+PTX", "sm_86"));
}

TEST_CASE("targets: the wrong code object is an exception that says how to rebuild") {
  CHECK_THROWS_WITH_AS(
      host::require_code_for({"gfx90a"}, "gfx942:sramecc+:xnack-"),
      "this GPU is gfx942:sramecc+:xnack-, but hipattn was built for gfx90a. Reinstall it with "
      "PYTORCH_ROCM_ARCH=\"gfx90a;gfx942\"",
      DeviceError);
  CHECK_THROWS_WITH_AS(host::require_code_for({"sm_90"}, "sm_86"),
                       doctest::Contains("TORCH_CUDA_ARCH_LIST=\"8.6\""), DeviceError);
  CHECK_THROWS_WITH_AS(host::require_code_for({"sm_80"}, "sm_75"), doctest::Contains("needs sm_80 or newer"),
                       DeviceError);
}

}  // namespace
}  // namespace hipattn::test
