#include "support/emulator_backend.h"

#include <doctest/doctest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <new>

#include "support/backend.h"

namespace hipattn::test {
namespace {

constexpr size_t kAlignment = 16;
// Wide enough that a whole tile read past either end still lands in it.
constexpr size_t kGuardBytes = size_t{1} << 20;
// Few enough that the tests' small shapes both fill the device and leave it idle.
constexpr int kComputeUnits = 8;

size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

// A guard, whole pages that end with the allocation, and a guard.
struct Mapping {
  size_t open_bytes, total_bytes, offset;

  explicit Mapping(size_t bytes)
      : open_bytes(round_up(bytes, sysconf(_SC_PAGESIZE))),
        total_bytes(open_bytes + 2 * kGuardBytes),
        offset(kGuardBytes + open_bytes - round_up(bytes, kAlignment)) {}
};

EmulatorOptions forbidding_bank_conflicts(EmulatorOptions options) {
  options.on_bank_counts = [](const KernelId& kernel, const BankCounts& counts) {
    INFO(name_of(kernel), " makes ", counts.reads, " operand reads");
    CHECK(counts.conflicts == 0);
  };
  return options;
}

}  // namespace

EmulatorOptions emulator_options() {
  EmulatorOptions options;
  options.source_roots = {HIPATTN_PROJECT_DIR "/csrc", HIPATTN_PROJECT_DIR "/tests/cpp"};
  options.compute_units = kComputeUnits;
  return options;
}

Queue& test_queue() {
  static const char* const target = std::getenv("HIPATTN_TEST_TARGET");
  static EmulatorQueue queue(target != nullptr ? target : "gfx942",
                             forbidding_bank_conflicts(emulator_options()));
  return queue;
}

void* allocate_on_device(size_t bytes) {
  const Mapping mapping(bytes);
  void* start = mmap(nullptr, mapping.total_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) throw std::bad_alloc();
  char* open = static_cast<char*>(start) + kGuardBytes;
  if (mprotect(open, mapping.open_bytes, PROT_READ | PROT_WRITE) != 0) throw std::bad_alloc();
  std::memset(open, 0xff, mapping.open_bytes);
  return static_cast<char*>(start) + mapping.offset;
}

void free_on_device(void* memory, size_t bytes) noexcept {
  const Mapping mapping(bytes);
  munmap(static_cast<char*>(memory) - mapping.offset, mapping.total_bytes);
}

void copy_to_device(void* to, const void* from, size_t bytes) { std::memcpy(to, from, bytes); }

void copy_to_host(void* to, const void* from, size_t bytes) { std::memcpy(to, from, bytes); }

}  // namespace hipattn::test
