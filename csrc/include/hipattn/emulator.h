// The lane emulator: runs an AMD target's kernel source on the CPU, with a fiber for each lane.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "hipattn/queue.h"

namespace hipattn {

// A launch's reads of products' operands from LDS, a wavefront at a time, and the cycles lost to bank
// conflicts.
struct BankCounts {
  int64_t reads = 0;
  int64_t conflicts = 0;
};

struct EmulatorOptions {
  // Folders searched, in order, for a kernel's header and its includes. One of them must be hipattn's `csrc`.
  std::vector<std::string> source_roots;
  // Where compiled kernels are kept. Empty: $HIPATTN_CACHE_DIR, else hipattn in $XDG_CACHE_HOME or ~/.cache.
  std::string cache_dir;
  // Empty: $CXX, else g++.
  std::string compiler;
  // Passed to the compiler last, after the words of $HIPATTN_EMULATOR_FLAGS.
  std::vector<std::string> extra_flags;
  // Whether each compilation is announced on stderr.
  bool progress = true;
  // What plans see. 0 is the count of a typical GPU of the target.
  int compute_units = 0;
  // The most CPU threads that a launch uses. 0: $OMP_NUM_THREADS, else one for each CPU, but at most 16.
  int threads = 0;
  // Decides the order in which wavefronts and lanes run. Unset: $HIPATTN_EMULATOR_SEED, else 0.
  std::optional<uint64_t> seed;
  // Called after each launch on gfx942 and gfx950, whose banks are modelled. Unset: the counts go to stderr
  // if $HIPATTN_EMULATOR_BANKS is 1, and are otherwise not taken.
  std::function<void(const KernelId&, const BankCounts&)> on_bank_counts;
};

// Cheap to make, and safe to share between threads. Device memory is the process's own.
class EmulatorQueue final : public Queue {
 public:
  // Throws InvalidArgument if `target` is not one of emulated_targets(). Compiles nothing.
  EmulatorQueue(std::string_view target, EmulatorOptions options);
  const Device& device() const override { return device_; }
  void prepare(const Launch& launch) override;
  // Compiles the kernel unless it is cached, and returns when it has run. Throws DeviceError if it can't be
  // compiled, or if it breaks a rule of the device.
  void launch(const Launch& launch, const void* args) override;

 private:
  Device device_;
  EmulatorOptions options_;
};

std::vector<std::string> emulated_targets();

}  // namespace hipattn
