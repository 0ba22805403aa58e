#include "emulator/options.h"

#include <pwd.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cstdio>
#include <cstdlib>

#include "emulator/compiler.h"
#include "host/common/checks.h"

namespace hipattn::emulator {
namespace {

using host::require;

// An empty variable counts as unset.
std::string variable(const char* name, const char* otherwise = "") {
  const char* value = std::getenv(name);
  return value != nullptr && *value != '\0' ? value : otherwise;
}

std::string default_cache_dir() {
  if (std::string own = variable("HIPATTN_CACHE_DIR"); !own.empty()) return own;
  if (const std::string shared = variable("XDG_CACHE_HOME"); !shared.empty()) return shared + "/hipattn";
  if (const std::string home = variable("HOME"); !home.empty()) return home + "/.cache/hipattn";
  passwd user{};
  passwd* found = nullptr;
  char text[4096];
  getpwuid_r(getuid(), &user, text, sizeof text, &found);
  require(found != nullptr, "the emulator has no home folder for its cache: set HIPATTN_CACHE_DIR");
  return std::string(user.pw_dir) + "/.cache/hipattn";
}

uint64_t default_seed() {
  const std::string text = variable("HIPATTN_EMULATOR_SEED", "0");
  uint64_t seed = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), seed);
  require(error == std::errc() && *end == '\0',
          "HIPATTN_EMULATOR_SEED must be an integer from 0 to 2^64 - 1, but is \"", text, "\"");
  return seed;
}

bool prints_bank_counts() {
  const std::string text = variable("HIPATTN_EMULATOR_BANKS", "0");
  require(text == "0" || text == "1", "HIPATTN_EMULATOR_BANKS must be 0 or 1, but is \"", text, "\"");
  return text == "1";
}

void print_bank_counts(const KernelId& kernel, const BankCounts& counts) {
  std::fputs(host::join("hipattn: ", name_of(kernel), ": ", counts.reads, " operand reads, ",
                        counts.conflicts, " bank conflicts\n")
                 .c_str(),
             stderr);
}

int default_threads() {
  constexpr int kMostByDefault = 16;  // each keeps up to a thousand stacks
  // This variable is OpenMP's to validate.
  const std::string text = variable("OMP_NUM_THREADS");
  int threads = 0;
  std::from_chars(text.data(), text.data() + text.size(), threads);
  cpu_set_t cpus;
  if (threads <= 0 && sched_getaffinity(0, sizeof cpus, &cpus) == 0) threads = CPU_COUNT(&cpus);
  return std::clamp(threads, 1, kMostByDefault);
}

}  // namespace

EmulatorOptions with_defaults(EmulatorOptions options) {
  require(options.compute_units >= 0, "compute_units must be 0 or more, but is ", options.compute_units);
  require(options.threads >= 0, "threads must be 0 or more, but is ", options.threads);
  if (options.cache_dir.empty()) options.cache_dir = default_cache_dir();
  if (options.compiler.empty()) options.compiler = variable("CXX", "g++");
  if (options.threads == 0) options.threads = default_threads();
  if (!options.seed) options.seed = default_seed();
  if (!options.on_bank_counts && prints_bank_counts()) options.on_bank_counts = print_bank_counts;
  const std::vector<std::string> flags = words_of(variable("HIPATTN_EMULATOR_FLAGS"));
  options.extra_flags.insert(options.extra_flags.begin(), flags.begin(), flags.end());
  return options;
}

}  // namespace hipattn::emulator
