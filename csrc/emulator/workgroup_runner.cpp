#include "emulator/workgroup_runner.h"

#include <utility>

#include "emulator/matrix.h"
#include "host/common/checks.h"

namespace hipattn::emulator {
namespace {

using host::join;

constexpr size_t kStackBytes = 512 << 10;
constexpr size_t kStackGuardBytes = 256 << 10;
constexpr size_t kStackStride = kStackGuardBytes + kStackBytes;
constexpr int kMaxWaveSize = 64;
constexpr char kBarrier[] = "barrier";

thread_local WorkgroupRunner* active_runner = nullptr;

uint64_t mix(uint64_t state, uint64_t value) {
  constexpr uint64_t kOdd = 0x9e3779b97f4a7c15;
  const uint64_t product = (state + value + 1) * kOdd;
  return (product ^ product >> 32) * kOdd >> 16;
}

std::string describe(Site site) { return join(site.file, ":", site.line); }

}  // namespace

// The code that runs on the lanes' stacks. It holds nothing that needs destroying, and never throws. Each
// operation of a wavefront comes with its Completion, which the scheduler runs.
struct LaneCalls {
  using Lane = WorkgroupRunner::Lane;

  // Passes straight to the wavefront's next lane. Only the last one wakes the scheduler.
  static void yield(WorkgroupRunner& runner, const char* waits_at, Site site) {
    Lane& lane = *runner.current_;
    lane.waits_at = waits_at;
    lane.site = site;
    const bool last = ++runner.turn_ == static_cast<unsigned>(runner.grid_->wave_size);
    runner.current_ = last ? nullptr : &runner.wave_[runner.turn_ ^ runner.turn_mask_];
    lane.fiber.switch_to(last ? runner.scheduler_ : runner.current_->fiber);
  }

  static void yield_with_error(WorkgroupRunner& runner, const char* problem, Site site) {
    Lane& lane = *std::exchange(runner.current_, nullptr);
    lane.site = site;
    runner.failed_lane_ = &lane;
    runner.problem_ = problem;
    lane.fiber.switch_to(runner.scheduler_);
  }

  // Between workgroups the runner may move to another thread, so this must not read a thread_local.
  [[noreturn]] static void lane_main(void* argument) {
    WorkgroupRunner& runner = *static_cast<WorkgroupRunner*>(argument);
    for (;;) {
      runner.grid_->kernel->run_lane(runner.grid_->args);
      if (runner.current_->loads.count() > 0) {
        yield_with_error(runner, "it ends before it has waited for a load to LDS",
                         runner.current_->last_load);
      }
      yield(runner, nullptr, {});
    }
  }

  // Offers a value to an operation of the whole wavefront, and returns this lane's result.
  static uint64_t cross_lane(const char* name, Site site, uint64_t offered,
                             WorkgroupRunner::Completion complete) {
    WorkgroupRunner& runner = *active_runner;
    Lane& lane = *runner.current_;
    lane.offered = offered;
    runner.complete_ = complete;
    yield(runner, name, site);
    return lane.received;
  }

  static const Position* position() { return &active_runner->current_->position; }

  static void sync_workgroup(Site site) { yield(*active_runner, kBarrier, site); }

  static void sync_wave(Site site) {
    cross_lane("wave barrier", site, 0, [](WorkgroupRunner&, Lane*, int) {});
  }

  static uint32_t exchange(Site site, uint32_t value, unsigned source) {
    active_runner->current_->source = source;
    return cross_lane("lane permute", site, value, [](WorkgroupRunner&, Lane* wave, int size) {
      for (int lane = 0; lane < size; ++lane) wave[lane].received = wave[wave[lane].source].offered;
    });
  }

  static uint64_t ballot(Site site, bool vote) {
    return cross_lane("ballot", site, vote ? 1 : 0, [](WorkgroupRunner&, Lane* wave, int size) {
      uint64_t votes = 0;
      for (int lane = 0; lane < size; ++lane) votes |= wave[lane].offered << lane;
      for (int lane = 0; lane < size; ++lane) wave[lane].received = votes;
    });
  }

  // Each 16 lanes offer 4 rows of 16 elements, 4 lanes to a row, and receive a column each.
  static uint64_t transpose(Site site, uint64_t elements) {
    return cross_lane("transposing read", site, elements, [](WorkgroupRunner&, Lane* wave, int size) {
      for (int lane = 0; lane < size; ++lane) {
        wave[lane].received = 0;
        for (int row = 0; row < 4; ++row) {
          const uint64_t offered = wave[lane / 16 * 16 + 4 * row + lane % 16 / 4].offered;
          wave[lane].received |= (offered >> lane % 4 * 16 & 0xffff) << row * 16;
        }
      }
    });
  }

  static void multiply(Site site, const MatrixOperands* own) {
    active_runner->current_->operands = own;
    cross_lane("matrix instruction", site, 0, [](WorkgroupRunner& runner, Lane* wave, int size) {
      const MatrixOperands* operands[kMaxWaveSize] = {};
      for (int lane = 0; lane < size; ++lane) operands[lane] = wave[lane].operands;
      if (const int lane = first_lane_with_bad_copy(operands, size); lane >= 0) {
        const unsigned thread = wave[lane].position.thread;
        runner.raise(join("WMMA operands differ between half-waves: thread ", thread,
                          " must hold the same A and B as thread ", thread - size / 2, " (",
                          describe(wave[lane].site), ")"));
      }
      multiply_across_wave(operands, size);
    });
  }

  static void read_operand(Site site, const void* address, int bytes) {
    active_runner->current_->read_bytes = bytes;
    const ptrdiff_t offset = static_cast<const char*>(address) - static_cast<char*>(position()->lds);
    cross_lane("operand read", site, offset, [](WorkgroupRunner& runner, Lane* wave, int size) {
      uint32_t offsets[kMaxWaveSize] = {};
      for (int lane = 0; lane < size; ++lane) offsets[lane] = static_cast<uint32_t>(wave[lane].offered);
      BankTally& banks = *runner.grid_->banks;
      ++banks.reads;
      banks.conflicts += bank_conflicts(banks.family, offsets, wave[0].read_bytes);
    });
  }

  static void load_to_lds(Site site, void* lds, const void* bytes) {
    Lane& lane = *active_runner->current_;
    lane.last_load = site;
    lane.loads.start(lds, bytes);
  }

  // The lanes meet first, so that none lands its bytes under an earlier read of another's.
  static void await_loads(Site site, unsigned pending) {
    cross_lane("wait for loads", site, pending, [](WorkgroupRunner&, Lane* wave, int size) {
      for (int lane = 0; lane < size; ++lane) wave[lane].loads.land_all_but(wave[0].offered);
    });
  }

  static void fail(Site site, const char* problem) { yield_with_error(*active_runner, problem, site); }

  static void on_fault(const siginfo_t& fault) {
    if (active_runner == nullptr || active_runner->current_ == nullptr) return;
    active_runner->fault_ = fault;
    yield_with_error(*active_runner, nullptr, {});
  }
};

const Runtime kRuntime = {
    LaneCalls::position,    LaneCalls::sync_workgroup, LaneCalls::sync_wave,    LaneCalls::exchange,
    LaneCalls::ballot,      LaneCalls::multiply,       LaneCalls::read_operand, LaneCalls::transpose,
    LaneCalls::load_to_lds, LaneCalls::await_loads,    LaneCalls::fail};

WorkgroupRunner::WorkgroupRunner()
    : stacks_((kMaxWorkgroupThreads + 1) * kStackStride),
      fault_stack_(stacks_.open(kMaxWorkgroupThreads * kStackStride + kStackGuardBytes, kStackBytes)),
      lanes_(std::make_unique<Lane[]>(kMaxWorkgroupThreads)) {}

WorkgroupRunner::~WorkgroupRunner() {
  if (active_runner == this) active_runner = nullptr;
#ifdef HIPATTN_ADDRESS_SANITIZER
  // Frames that never returned would leave their poison to the next user of these addresses.
  ASAN_UNPOISON_MEMORY_REGION(fault_stack_, kStackBytes);
  for (int index = 0; index < prepared_lanes_; ++index) {
    ASAN_UNPOISON_MEMORY_REGION(fault_stack_ - (kMaxWorkgroupThreads - index) * kStackStride, kStackBytes);
  }
#endif
}

FaultTrap WorkgroupRunner::trap_faults() { return {LaneCalls::on_fault, fault_stack_, kStackBytes}; }

void WorkgroupRunner::add_lanes(int count) {
  for (; prepared_lanes_ < count; ++prepared_lanes_) {
    const size_t index = prepared_lanes_;
    char* stack = stacks_.open(index * kStackStride + kStackGuardBytes, kStackBytes);
    // Stacks whose tops were all equally aligned would fight over a few sets of the CPU's caches.
    const size_t stagger = index % kMaxWaveSize * 17 * 64;
    lanes_[index].fiber.prepare(stack, kStackBytes - stagger, LaneCalls::lane_main, this);
  }
}

// Workgroups 2n and 2n + 1 get the same bits and use them in reverse, so two workgroups try every pair both
// ways round.
uint64_t WorkgroupRunner::shuffle_bits(uint64_t step) const {
  return mix(mix(mix(grid_->seed, workgroup_ / 2), phase_), step);
}

void WorkgroupRunner::run(const Grid& grid, unsigned workgroup) {
  active_runner = this;
  grid_ = &grid;
  workgroup_ = workgroup;
  const int threads = grid.kernel->threads;
  const int waves = threads / grid.wave_size;
  add_lanes(threads);
  char* lds = lds_.reset(grid.lds_bytes, workgroup % 2 == 0);
  for (int thread = 0; thread < threads; ++thread) {
    lanes_[thread].position = {
        static_cast<unsigned>(thread), static_cast<unsigned>(threads), workgroup, grid.workgroups, lds,
        grid.banks != nullptr};
  }

  phase_ = 0;
  do {
    const uint64_t bits = shuffle_bits(0);
    const bool backward = (bits + workgroup) % 2 != 0;
    for (int turn = 0; turn < waves; ++turn) {
      run_wave(static_cast<int>((bits / 2 + (backward ? waves - 1 - turn : turn)) % waves));
    }
    for (int thread = grid.wave_size; thread < threads; thread += grid.wave_size) {
      require_same_stop(lanes_[0], lanes_[thread], "divergent barrier");
    }
    ++phase_;
  } while (lanes_[0].waits_at != nullptr);

  if (const char* stray = lds_.stray_write()) raise(describe_lds_overrun("write", stray - lds));
  active_runner = nullptr;
}

// Returns when the wavefront has finished or waits at a barrier.
void WorkgroupRunner::run_wave(int wave) {
  const int size = grid_->wave_size;
  wave_ = &lanes_[static_cast<size_t>(wave) * size];
  for (uint64_t step = 1;; ++step) {
    const uint64_t bits = shuffle_bits(step);
    turn_ = 0;
    turn_mask_ = (workgroup_ % 2 == 0 ? bits : ~bits) & (size - 1);
    current_ = &wave_[turn_mask_];
    scheduler_.switch_to(current_->fiber);

    if (failed_lane_ != nullptr) {
      raise(join(
          "thread ", failed_lane_->position.thread, ": ",
          problem_ == nullptr ? describe_fault() : join(problem_, " (", describe(failed_lane_->site), ")")));
    }
    for (int lane = 1; lane < size; ++lane) {
      const bool barrier = wave_[0].waits_at == kBarrier || wave_[lane].waits_at == kBarrier;
      require_same_stop(wave_[0], wave_[lane], barrier ? "divergent barrier" : "divergent wave operation");
    }
    if (wave_[0].waits_at == nullptr || wave_[0].waits_at == kBarrier) return;
    complete_(*this, wave_, size);
  }
}

inline void WorkgroupRunner::require_same_stop(const Lane& first, const Lane& second,
                                               const char* problem) const {
  if (first.waits_at == second.waits_at && first.site.line == second.site.line &&
      first.site.file == second.site.file) {
    return;
  }
  raise(join(problem, ": ", describe_stop(first), ", but ", describe_stop(second)));
}

std::string WorkgroupRunner::describe_stop(const Lane& lane) {
  if (lane.waits_at == nullptr) return join("thread ", lane.position.thread, " has finished");
  return join("thread ", lane.position.thread, " waits at the ", lane.waits_at, " in ", describe(lane.site));
}

std::string WorkgroupRunner::describe_fault() const {
  if (fault_.si_signo == SIGFPE) return "integer division by zero, or one that overflows";
  if (fault_.si_signo == SIGILL || fault_.si_signo == SIGTRAP) return "trap or illegal instruction";
  if (fault_.si_code == SI_KERNEL) return "memory fault: a misaligned vector access, or a wild address";
  if (const auto offset = lds_.offset_of(fault_.si_addr)) return describe_lds_overrun("access", *offset);
  if (stacks_.contains(fault_.si_addr)) return "stack overflow, or an index far outside a local array";
  return join("memory fault at address ", fault_.si_addr);
}

std::string WorkgroupRunner::describe_lds_overrun(const char* access, ptrdiff_t offset) const {
  return join("LDS ", access, " out of bounds at byte ", offset, ", where the launch has ", grid_->lds_bytes,
              " bytes");
}

void WorkgroupRunner::raise(const std::string& problem) const {
  throw DeviceError(join("workgroup ", workgroup_, ": ", problem));
}

}  // namespace hipattn::emulator
