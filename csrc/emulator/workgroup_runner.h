// Runs one workgroup at a time, with a fiber for each lane.
//
// A wavefront's lanes run one after another, each until it needs the others. The wavefront goes on like that
// as far as it can, which is to a barrier, before the next wavefront starts. So a missing barrier gives stale
// data or NaN.
#pragma once

#include <csignal>
#include <memory>
#include <string>

#include "emulator/device/abi.h"
#include "emulator/fault_trap.h"
#include "emulator/fiber.h"
#include "emulator/grid.h"
#include "emulator/lds.h"
#include "emulator/loads_in_flight.h"
#include "emulator/mapping.h"

namespace hipattn::emulator {

inline constexpr int kMaxWorkgroupThreads = 1024;

// What kernels call. Only a lane may use it.
extern const Runtime kRuntime;

class WorkgroupRunner {
 public:
  WorkgroupRunner();
  ~WorkgroupRunner();

  // Must be alive, on the same thread, during `run`.
  FaultTrap trap_faults();

  // Throws DeviceError, after which the runner can't be used again: its lanes are stuck halfway.
  void run(const Grid& grid, unsigned workgroup);

 private:
  friend struct LaneCalls;

  struct Lane {
    Fiber fiber;
    const char* waits_at = nullptr;  // the operation's name, or null once the lane has finished
    Site site{};
    uint64_t offered = 0;
    unsigned source = 0;
    int read_bytes = 0;
    uint64_t received = 0;
    const MatrixOperands* operands = nullptr;
    Position position{};
    LoadsInFlight loads;
    Site last_load{};
  };

  // Carries out the operation at which all lanes of the running wavefront wait. It may throw.
  using Completion = void (*)(WorkgroupRunner& runner, Lane* wave, int wave_size);

  void add_lanes(int count);
  void run_wave(int wave);
  uint64_t shuffle_bits(uint64_t step) const;
  void require_same_stop(const Lane& first, const Lane& second, const char* problem) const;
  static std::string describe_stop(const Lane& lane);
  std::string describe_fault() const;
  std::string describe_lds_overrun(const char* access, ptrdiff_t offset) const;
  [[noreturn]] void raise(const std::string& problem) const;

  Mapping stacks_;
  char* fault_stack_;
  Lds lds_;
  std::unique_ptr<Lane[]> lanes_;
  int prepared_lanes_ = 0;
  Fiber scheduler_;

  const Grid* grid_ = nullptr;
  unsigned workgroup_ = 0;
  uint64_t phase_ = 0;  // barriers passed

  // The wavefront that is running. Its lanes take their turns in the order `turn ^ turn_mask_`.
  Lane* wave_ = nullptr;
  Lane* current_ = nullptr;  // null while the scheduler runs
  unsigned turn_ = 0;
  unsigned turn_mask_ = 0;
  Completion complete_ = nullptr;

  const Lane* failed_lane_ = nullptr;
  const char* problem_ = nullptr;  // null after a fault
  siginfo_t fault_{};
};

}  // namespace hipattn::emulator
