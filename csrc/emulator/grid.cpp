#include "emulator/grid.h"

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <exception>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "emulator/workgroup_runner.h"

namespace hipattn::emulator {
namespace {

// A runner's stacks take milliseconds to map, so runners are kept between launches.
class RunnerPool {
 public:
  std::unique_ptr<WorkgroupRunner> take() {
    const std::lock_guard lock(mutex_);
    if (idle_.empty()) return std::make_unique<WorkgroupRunner>();
    std::unique_ptr<WorkgroupRunner> runner = std::move(idle_.back());
    idle_.pop_back();
    return runner;
  }

  void put_back(std::unique_ptr<WorkgroupRunner> runner) {
    const std::lock_guard lock(mutex_);
    idle_.push_back(std::move(runner));
  }

 private:
  std::mutex mutex_;
  std::vector<std::unique_ptr<WorkgroupRunner>> idle_;
};

RunnerPool& runner_pool() {
  static auto* const pool = new RunnerPool;  // never destroyed: another thread may be launching at exit
  return *pool;
}

// The caller may have asked its CPU to flush subnormals, which must not reach the kernel.
class DefaultFloatMode {
 public:
  DefaultFloatMode() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;
  ~DefaultFloatMode() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_{};
};

// Dispatches workgroups in order. Every workgroup before a failed one still runs, so the error does not
// depend on timing.
class Dispatcher {
 public:
  explicit Dispatcher(const Grid& grid) : grid_(grid) {}

  // Runs workgroups until none is left, or until `deadline` has passed.
  void work(std::chrono::steady_clock::time_point deadline) noexcept {
    unsigned workgroup = grid_.workgroups;
    try {
      const DefaultFloatMode float_mode;
      std::unique_ptr<WorkgroupRunner> runner = runner_pool().take();
      {
        const FaultTrap trap = runner->trap_faults();
        while (std::chrono::steady_clock::now() < deadline && (workgroup = next_++) < grid_.workgroups) {
          runner->run(grid_, workgroup);
        }
      }
      runner_pool().put_back(std::move(runner));
    } catch (...) {
      next_ = grid_.workgroups;
      const std::lock_guard lock(mutex_);
      if (error_ && failed_workgroup_ <= workgroup) return;
      error_ = std::current_exception();
      failed_workgroup_ = workgroup;
    }
  }

  unsigned workgroups_left() const { return grid_.workgroups - std::min(next_.load(), grid_.workgroups); }

  void rethrow_error() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  const Grid& grid_;
  std::atomic<unsigned> next_ = 0;
  std::mutex mutex_;
  std::exception_ptr error_;
  unsigned failed_workgroup_ = 0;
};

}  // namespace

void run_grid(const Grid& grid, int max_threads) {
  constexpr auto kNever = std::chrono::steady_clock::time_point::max();
  constexpr auto kWorthThreads = std::chrono::milliseconds(2);
  Dispatcher dispatcher(grid);
  dispatcher.work(std::chrono::steady_clock::now() + kWorthThreads);
  if (const unsigned workgroups_left = dispatcher.workgroups_left(); workgroups_left > 0) {
    const unsigned threads = std::min<unsigned>(max_threads, workgroups_left);
    std::vector<std::thread> others;
    others.reserve(threads);
    try {
      while (others.size() + 1 < threads) others.emplace_back([&] { dispatcher.work(kNever); });
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): those that did start do the work
    }
    dispatcher.work(kNever);
    for (std::thread& other : others) other.join();
  }
  dispatcher.rethrow_error();
}

}  // namespace hipattn::emulator
