#include "emulator/workgroup_runner.h"

#include "emulator/matrix.h"
#include "host/common/checks.h"

namespace hipattn::emulator {
namespace {

using host::join;

constexpr size_t kStackBytes = 512 << 10;
constexpr size_t kStackGuardBytes = 256 << 10;
constexpr size_t kStackStride = kStackGuardBytes + kStackBytes;
constexpr int kMaxWaveSize = 64;

thread_local WorkgroupRunner* active_runner = nullptr;

uint64_t mix(uint64_t state, uint64_t value) {
  constexpr uint64_t kOdd = 0x9e3779b97f4a7c15;
  const uint64_t product = (state + value + 1) * kOdd;
  return (product ^ product >> 32) * kOdd >> 16;
}

std::string describe(Site site) { return join(site.file, ":", site.line); }

}  // namespace

// The code that runs on the lanes' stacks. It holds nothing that needs destroying, and never throws.
struct LaneCalls {
  using Lane = WorkgroupRunner::Lane;
  using Stop = WorkgroupRunner::Stop;

  // Passes straight to the wavefront's next lane. Only the last one wakes the scheduler.
  static void yield(WorkgroupRunner& runner, Stop stop, Site site) {
    Lane& lane = *runner.current_;
    lane.stop = stop;
    lane.site = site;
    const bool last = ++runner.turn_ == static_cast<unsigned>(runner.grid_->wave_size);
    runner.current_ = last ? nullptr : &runner.wave_[runner.turn_ ^ runner.turn_mask_];
    lane.fiber.switch_to(last ? runner.scheduler_ : runner.current_->fiber);
  }

  static void yield_with_error(WorkgroupRunner& runner, Stop stop, Site site) {
    Lane& lane = *runner.current_;
    lane.stop = stop;
    lane.site = site;
    runner.failed_lane_ = &lane;
    runner.current_ = nullptr;
    lane.fiber.switch_to(runner.scheduler_);
  }

  // Between workgroups the runner may move to another thread, so this must not read a thread_local.
  [[noreturn]] static void lane_main(void* argument) {
    WorkgroupRunner& runner = *static_cast<WorkgroupRunner*>(argument);
    for (;;) {
      runner.grid_->kernel->run_lane(runner.grid_->args);
      if (runner.current_->loads.count() > 0) {
        runner.problem_ = "it ends before it has waited for a load to LDS";
        yield_with_error(runner, Stop::failed, runner.current_->last_load);
      }
      yield(runner, Stop::finished, {});
    }
  }

  static const Position* position() { return &active_runner->current_->position; }

  static void sync_workgroup(Site site) { yield(*active_runner, Stop::sync_workgroup, site); }

  static void sync_wave(Site site) { yield(*active_runner, Stop::sync_wave, site); }

  // Offers a value to an operation of the whole wavefront, and returns this lane's result.
  static uint64_t cross_lane(Stop stop, Site site, uint64_t offered) {
    WorkgroupRunner& runner = *active_runner;
    Lane& lane = *runner.current_;
    lane.offered = offered;
    yield(runner, stop, site);
    return lane.received;
  }

  static uint32_t exchange(Site site, uint32_t value, unsigned source) {
    active_runner->current_->source = source;
    return static_cast<uint32_t>(cross_lane(Stop::exchange, site, value));
  }

  static uint64_t ballot(Site site, bool vote) { return cross_lane(Stop::ballot, site, vote ? 1 : 0); }

  static uint64_t transpose(Site site, uint64_t elements) {
    return cross_lane(Stop::transpose, site, elements);
  }

  static void multiply(Site site, const MatrixOperands* operands) {
    active_runner->current_->operands = operands;
    yield(*active_runner, Stop::multiply, site);
  }

  static void read_operand(Site site, const void* address, int bytes) {
    Lane& lane = *active_runner->current_;
    lane.read_bytes = bytes;
    cross_lane(Stop::read_operand, site,
               static_cast<const char*>(address) - static_cast<char*>(lane.position.lds));
  }

  static void load_to_lds(Site site, void* lds, const void* bytes) {
    Lane& lane = *active_runner->current_;
    lane.last_load = site;
    lane.loads.start(lds, bytes);
  }

  // The lanes meet first, so that none lands its bytes under an earlier read of another's.
  static void await_loads(Site site, unsigned pending) { cross_lane(Stop::await_loads, site, pending); }

  static void fail(Site site, const char* problem) {
    active_runner->problem_ = problem;
    yield_with_error(*active_runner, Stop::failed, site);
  }

  static void on_fault(const siginfo_t& fault) {
    if (active_runner == nullptr || active_runner->current_ == nullptr) return;
    active_runner->fault_ = fault;
    yield_with_error(*active_runner, Stop::faulted, {});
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
  } while (lanes_[0].stop != Stop::finished);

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
      raise(join("thread ", failed_lane_->position.thread, ": ",
                 failed_lane_->stop == Stop::faulted
                     ? describe_fault()
                     : join(problem_, " (", describe(failed_lane_->site), ")")));
    }
    for (int lane = 1; lane < size; ++lane) {
      const bool barrier = wave_[0].stop == Stop::sync_workgroup || wave_[lane].stop == Stop::sync_workgroup;
      require_same_stop(wave_[0], wave_[lane], barrier ? "divergent barrier" : "divergent wave operation");
    }
    if (wave_[0].stop == Stop::finished || wave_[0].stop == Stop::sync_workgroup) return;
    complete_wave_operation();
  }
}

void WorkgroupRunner::complete_wave_operation() {
  const int size = grid_->wave_size;
  if (wave_[0].stop == Stop::exchange) {
    for (int lane = 0; lane < size; ++lane) wave_[lane].received = wave_[wave_[lane].source].offered;
  } else if (wave_[0].stop == Stop::ballot) {
    uint64_t votes = 0;
    for (int lane = 0; lane < size; ++lane) votes |= wave_[lane].offered << lane;
    for (int lane = 0; lane < size; ++lane) wave_[lane].received = votes;
  } else if (wave_[0].stop == Stop::multiply) {
    complete_multiply();
  } else if (wave_[0].stop == Stop::read_operand) {
    count_bank_conflicts();
  } else if (wave_[0].stop == Stop::transpose) {
    complete_transpose();
  } else if (wave_[0].stop == Stop::await_loads) {
    for (int lane = 0; lane < size; ++lane)
      wave_[lane].loads.land_all_but(static_cast<unsigned>(wave_[0].offered));
  }
}

// Each 16 lanes offer 4 rows of 16 elements, 4 lanes to a row, and receive a column each.
void WorkgroupRunner::complete_transpose() {
  for (int lane = 0; lane < grid_->wave_size; ++lane) {
    uint64_t column = 0;
    for (int row = 0; row < 4; ++row) {
      const uint64_t offered = wave_[lane / 16 * 16 + 4 * row + lane % 16 / 4].offered;
      column |= (offered >> lane % 4 * 16 & 0xffff) << row * 16;
    }
    wave_[lane].received = column;
  }
}

void WorkgroupRunner::count_bank_conflicts() const {
  uint32_t offsets[kMaxWaveSize] = {};
  for (int lane = 0; lane < grid_->wave_size; ++lane)
    offsets[lane] = static_cast<uint32_t>(wave_[lane].offered);
  ++grid_->banks->reads;
  grid_->banks->conflicts += bank_conflicts(grid_->banks->family, offsets, wave_[0].read_bytes);
}

void WorkgroupRunner::complete_multiply() {
  const int size = grid_->wave_size;
  const MatrixOperands* operands[kMaxWaveSize] = {};
  for (int lane = 0; lane < size; ++lane) operands[lane] = wave_[lane].operands;
  if (const int lane = first_lane_with_bad_copy(operands, size); lane >= 0) {
    const unsigned thread = wave_[lane].position.thread;
    raise(join("WMMA operands differ between half-waves: thread ", thread,
               " must hold the same A and B as thread ", thread - size / 2, " (", describe(wave_[lane].site),
               ")"));
  }
  multiply_across_wave(operands, size);
}

inline void WorkgroupRunner::require_same_stop(const Lane& first, const Lane& second,
                                               const char* problem) const {
  if (first.stop == second.stop && first.site.line == second.site.line &&
      first.site.file == second.site.file) {
    return;
  }
  raise(join(problem, ": ", describe_stop(first), ", but ", describe_stop(second)));
}

std::string WorkgroupRunner::describe_stop(const Lane& lane) {
  constexpr const char* kNames[] = {"",
                                    "barrier",
                                    "wave barrier",
                                    "lane permute",
                                    "ballot",
                                    "matrix instruction",
                                    "operand read",
                                    "transposing read",
                                    "wait for loads"};
  if (lane.stop == Stop::finished) return join("thread ", lane.position.thread, " has finished");
  return join("thread ", lane.position.thread, " waits at the ", kNames[static_cast<int>(lane.stop)], " in ",
              describe(lane.site));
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
