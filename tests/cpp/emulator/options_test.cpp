#include "emulator/options.h"

#include <cstdlib>

#include "emulator/probe.h"

namespace hipattn::test {
namespace {

using emulator::with_defaults;

class ScopedVariable {
 public:
  ScopedVariable(const char* name, const char* value) : name_(name) {
    if (const char* before = std::getenv(name)) before_ = before;
    setenv(name, value, 1);
  }
  ScopedVariable(const ScopedVariable&) = delete;
  ScopedVariable& operator=(const ScopedVariable&) = delete;
  ~ScopedVariable() { before_ ? setenv(name_, before_->c_str(), 1) : unsetenv(name_); }

 private:
  const char* name_;
  std::optional<std::string> before_;
};

TEST_CASE("a library with the emulator alone has no GPU queue, and says so") {
  CHECK(built_targets().empty());
  CHECK_THROWS_WITH_AS(GpuQueue(0, nullptr), doctest::Contains("HIPATTN_BACKEND"), DeviceError);
}

TEST_CASE("each target describes its device") {
  const std::vector<Family> families = {Family::cdna2, Family::cdna3, Family::cdna4, Family::scalar32,
                                        Family::rdna3, Family::rdna3, Family::rdna4};
  const std::vector<std::string> targets = emulated_targets();
  REQUIRE(targets.size() == families.size());
  for (size_t index = 0; index < targets.size(); ++index) {
    const EmulatorQueue queue(targets[index], {});
    CHECK(queue.device().target == targets[index]);
    CHECK(queue.device().family == families[index]);
  }
  EmulatorOptions options;
  CHECK(EmulatorQueue("gfx942", options).device().compute_units == 304);
  options.compute_units = 3;
  CHECK(EmulatorQueue("gfx942", options).device().compute_units == 3);
}

TEST_CASE("bad targets and options are refused") {
  CHECK_THROWS_WITH_AS(
      EmulatorQueue("sm_90", {}),
      "target must be one of gfx90a, gfx942, gfx950, gfx1030, gfx1100, gfx1151, gfx1201, but is "
      "\"sm_90\"",
      InvalidArgument);
  EmulatorOptions options;
  SUBCASE("compute units") { options.compute_units = -1; }
  SUBCASE("threads") { options.threads = -1; }
  CHECK_THROWS_WITH_AS(EmulatorQueue("gfx942", options), doctest::Contains("must be 0 or more, but is -1"),
                       InvalidArgument);
  for (const char* text : {"x", "-1", "12 ", "18446744073709551616"}) {
    const ScopedVariable seed("HIPATTN_EMULATOR_SEED", text);
    CHECK_THROWS_WITH_AS(EmulatorQueue("gfx942", {}), doctest::Contains("HIPATTN_EMULATOR_SEED must be"),
                         InvalidArgument);
  }
}

TEST_CASE("the cache folder comes from the first variable that is set") {
  const auto folder = [](const char* own, const char* shared) {
    const ScopedVariable variables[] = {
        {"HIPATTN_CACHE_DIR", own}, {"XDG_CACHE_HOME", shared}, {"HOME", "/home/u"}};
    return with_defaults({}).cache_dir;
  };
  CHECK(folder("/own", "/shared") == "/own");
  CHECK(folder("", "/shared") == "/shared/hipattn");
  CHECK(folder("", "") == "/home/u/.cache/hipattn");
}

TEST_CASE("options win over the environment") {
  const ScopedVariable variables[] = {{"CXX", "c++"},
                                      {"HIPATTN_EMULATOR_FLAGS", " -g  -O0"},
                                      {"HIPATTN_EMULATOR_SEED", "9"},
                                      {"OMP_NUM_THREADS", "3"}};
  const EmulatorOptions defaults = with_defaults({});
  CHECK(defaults.compiler == "c++");
  CHECK(defaults.seed == 9);
  CHECK(defaults.threads == 3);

  EmulatorOptions options;
  options.compiler = "clang++";
  options.extra_flags = {"-O2"};
  options.seed = 0;
  options.threads = 5;
  options = with_defaults(options);
  CHECK(options.compiler == "clang++");
  CHECK(options.extra_flags == std::vector<std::string>{"-g", "-O0", "-O2"});
  CHECK(options.seed == 0);
  CHECK(options.threads == 5);
}

}  // namespace
}  // namespace hipattn::test
