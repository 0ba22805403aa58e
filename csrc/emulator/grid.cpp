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

#include "emulator/block_runner.h"

namespace hipattn::emulator {
namespace {

// A runner's stacks take milliseconds to map, so runners are kept between launches.
class RunnerPool {
 public:
  std::unique_ptr<BlockRunner> take() {
    const std::lock_guard lock(mutex_);
    if (idle_.empty()) return std::make_unique<BlockRunner>();
    std::unique_ptr<BlockRunner> runner = std::move(idle_.back());
    idle_.pop_back();
    return runner;
  }

  void put_back(std::unique_ptr<BlockRunner> runner) {
    const std::lock_guard lock(mutex_);
    idle_.push_back(std::move(runner));
  }

 private:
  std::mutex mutex_;
  std::vector<std::unique_ptr<BlockRunner>> idle_;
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

// Deals out blocks in order. Every block before a failed one still runs, so the error does not depend on
// timing.
class Dealer {
 public:
  explicit Dealer(const Grid& grid) : grid_(grid) {}

  // Runs blocks until none is left, or until `deadline` has passed.
  void work(std::chrono::steady_clock::time_point deadline) noexcept {
    unsigned block = grid_.blocks;
    try {
      const DefaultFloatMode float_mode;
      std::unique_ptr<BlockRunner> runner = runner_pool().take();
      {
        const FaultTrap trap = runner->trap_faults();
        while (std::chrono::steady_clock::now() < deadline && (block = next_++) < grid_.blocks) {
          runner->run(grid_, block);
        }
      }
      runner_pool().put_back(std::move(runner));
    } catch (...) {
      next_ = grid_.blocks;
      const std::lock_guard lock(mutex_);
      if (error_ && failed_block_ <= block) return;
      error_ = std::current_exception();
      failed_block_ = block;
    }
  }

  unsigned blocks_left() const { return grid_.blocks - std::min(next_.load(), grid_.blocks); }

  void rethrow_error() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  const Grid& grid_;
  std::atomic<unsigned> next_ = 0;
  std::mutex mutex_;
  std::exception_ptr error_;
  unsigned failed_block_ = 0;
};

}  // namespace

void run_grid(const Grid& grid, int max_threads) {
  constexpr auto kNever = std::chrono::steady_clock::time_point::max();
  constexpr auto kWorthThreads = std::chrono::milliseconds(2);
  Dealer dealer(grid);
  dealer.work(std::chrono::steady_clock::now() + kWorthThreads);
  if (const unsigned blocks_left = dealer.blocks_left(); blocks_left > 0) {
    const unsigned threads = std::min<unsigned>(max_threads, blocks_left);
    std::vector<std::thread> others;
    others.reserve(threads);
    try {
      while (others.size() + 1 < threads) others.emplace_back([&] { dealer.work(kNever); });
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): those that did start do the work
    }
    dealer.work(kNever);
    for (std::thread& other : others) other.join();
  }
  dealer.rethrow_error();
}

}  // namespace hipattn::emulator
