#include "emulator/grid.h"

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <exception>
#include <map>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "emulator/workgroup_runner.h"

namespace hipattn::emulator {
namespace {

std::mutex mutex;  // for the idle runners, and a launch's errors

// A runner's stacks take milliseconds to map, so runners are kept between launches.
std::vector<std::unique_ptr<WorkgroupRunner>>& idle_runners() {
  static auto& idle = *new std::vector<std::unique_ptr<WorkgroupRunner>>;  // may be in use at exit
  return idle;
}

std::unique_ptr<WorkgroupRunner> take_runner() {
  const std::lock_guard lock(mutex);
  if (idle_runners().empty()) return std::make_unique<WorkgroupRunner>();
  std::unique_ptr<WorkgroupRunner> runner = std::move(idle_runners().back());
  idle_runners().pop_back();
  return runner;
}

}  // namespace

// Workgroups are dispatched in order. Every one before a failed one still runs, so the error does not depend
// on timing.
void run_grid(const Grid& grid, int max_threads) {
  using Clock = std::chrono::steady_clock;
  std::atomic<unsigned> next = 0;
  std::map<unsigned, std::exception_ptr> errors;  // by workgroup
  const auto work_until = [&](Clock::time_point deadline) {
    unsigned workgroup = grid.workgroups;
    // The caller may have asked its CPU to flush subnormals, which must not reach the kernel.
    std::fenv_t float_mode;
    std::fegetenv(&float_mode);
    std::fesetenv(FE_DFL_ENV);
    try {
      std::unique_ptr<WorkgroupRunner> runner = take_runner();
      {
        const FaultTrap trap = runner->trap_faults();
        while (Clock::now() < deadline && (workgroup = next++) < grid.workgroups)
          runner->run(grid, workgroup);
      }
      const std::lock_guard lock(mutex);
      idle_runners().push_back(std::move(runner));
    } catch (...) {
      next = grid.workgroups;
      const std::lock_guard lock(mutex);
      errors.emplace(workgroup, std::current_exception());
    }
    std::fesetenv(&float_mode);
  };

  constexpr auto kWorthThreads = std::chrono::milliseconds(2);
  work_until(Clock::now() + kWorthThreads);
  if (next < grid.workgroups) {
    const unsigned threads = std::min<unsigned>(max_threads, grid.workgroups - next);
    std::vector<std::thread> others;
    others.reserve(threads);
    try {
      while (others.size() + 1 < threads) others.emplace_back(work_until, Clock::time_point::max());
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): those that did start do the work
    }
    work_until(Clock::time_point::max());
    for (std::thread& other : others) other.join();
  }
  if (!errors.empty()) std::rethrow_exception(errors.begin()->second);
}

}  // namespace hipattn::emulator
