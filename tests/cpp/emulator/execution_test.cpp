#include <csignal>
#include <thread>

#include "emulator/fault_trap.h"
#include "emulator/probe.h"

namespace hipattn::test {
namespace {

using probes::Scenario;

constexpr int kThreads = probes::kScenarioThreads;
constexpr KernelId kKernel = {"emulator/probes/scenarios.h", "ScenarioProbe"};
constexpr int kUnwritten = -1;  // the LDS's NaN, as an int

EmulatorQueue queue_for(const char* target, uint64_t seed = 0, int threads = 1) {
  EmulatorOptions options = emulator_options();
  options.seed = seed;
  options.threads = threads;
  return {target, options};
}

std::vector<int> play(Queue& queue, Scenario scenario, int parameter = 0, int workgroups = 2,
                      int lds_bytes = 1024) {
  std::vector<int> results(static_cast<size_t>(workgroups) * kThreads);
  const probes::ScenarioArgs args = {scenario, parameter, results.data()};
  queue.launch({kKernel, workgroups, kThreads, lds_bytes}, &args);
  return results;
}

bool all_equal(const std::vector<int>& results, int value) {
  return results == std::vector<int>(results.size(), value);
}

bool runs_every_thread(Queue& queue, int workgroups) {
  std::vector<int> expected(static_cast<size_t>(workgroups) * kThreads);
  for (int index = 0; index < workgroups * kThreads; ++index) expected[index] = workgroups * 1000000 + index;
  return play(queue, Scenario::report_position, 0, workgroups) == expected;
}

TEST_CASE("every thread of every workgroup runs, on one CPU thread or several") {
  for (const int threads : {1, 3}) {
    EmulatorQueue queue = queue_for("gfx942", 0, threads);
    CHECK(runs_every_thread(queue, 1));
    CHECK(runs_every_thread(queue, 2000));
  }
}

TEST_CASE("threads share a queue, and one's errors are its own") {
  EmulatorQueue queue = queue_for("gfx1201");
  constexpr int kRounds = 30;
  int successes[3] = {}, errors[3] = {};
  std::vector<std::thread> callers;
  callers.reserve(3);
  for (int caller = 0; caller < 3; ++caller) {
    callers.emplace_back([&, caller] {
      for (int round = 0; round < kRounds; ++round) {
        try {
          successes[caller] += runs_every_thread(queue, 50 + caller) ? 1 : 0;
          play(queue, Scenario::read_through_null);
        } catch (const DeviceError&) {
          ++errors[caller];
        }
      }
    });
  }
  for (std::thread& caller : callers) caller.join();
  for (int caller = 0; caller < 3; ++caller) {
    CHECK(successes[caller] == kRounds);
    CHECK(errors[caller] == kRounds);
  }
}

TEST_CASE("a missing barrier shows within two workgroups, whichever wave or lane writes") {
  for (const char* target : {"gfx942", "gfx1201"}) {
    for (const uint64_t seed : {0, 1, 2}) {
      EmulatorQueue queue = queue_for(target, seed);
      for (const int writer : {0, 37, 64, 127}) {
        INFO(std::string(target), ", seed ", seed, ", writer ", writer);
        const int lane = writer % lanes_of(queue);
        CHECK(all_equal(play(queue, Scenario::pass_between_waves, writer), 7));
        CHECK_FALSE(all_equal(play(queue, Scenario::pass_between_waves_without_barrier, writer), 7));
        CHECK(all_equal(play(queue, Scenario::pass_between_lanes, lane), 7));
        CHECK_FALSE(all_equal(play(queue, Scenario::pass_between_lanes_without_barrier, lane), 7));
      }
    }
  }
}

TEST_CASE("the order of lanes follows from the seed alone") {
  const auto order = [](uint64_t seed, int threads) {
    EmulatorQueue queue = queue_for("gfx1201", seed, threads);
    return play(queue, Scenario::record_order, 0, 2000);
  };
  CHECK(order(5, 1) == order(5, 3));
  CHECK(order(5, 1) != order(6, 1));
}

TEST_CASE("each workgroup's LDS starts as NaN") {
  EmulatorQueue queue = queue_for("gfx942");
  for (const int word : {0, 255}) CHECK(all_equal(play(queue, Scenario::write_lds, word, 5), kUnwritten));
}

TEST_CASE("LDS accesses out of bounds are errors") {
  EmulatorQueue queue = queue_for("gfx942");
  CHECK_DEVICE_ERROR(play(queue, Scenario::read_lds, 256, 1),
                     "out of bounds at byte 1024, where the launch has 1024");
  CHECK_DEVICE_ERROR(play(queue, Scenario::read_lds, -1), "out of bounds at byte -4");
  CHECK_DEVICE_ERROR(play(queue, Scenario::read_lds, 1 << 20), "out of bounds at byte 4194304");
  CHECK_DEVICE_ERROR(play(queue, Scenario::read_lds, 0, 1, 0), "out of bounds at byte 0");
  CHECK_DEVICE_ERROR(play(queue, Scenario::write_lds, -1, 1), "LDS write out of bounds at byte -4");
  CHECK_DEVICE_ERROR(play(queue, Scenario::write_lds, 5, 1, 20), "LDS write out of bounds at byte 20");

  // A smaller launch must not inherit a larger one's room.
  play(queue, Scenario::write_lds, 16383, 2, 65536);
  CHECK_DEVICE_ERROR(play(queue, Scenario::read_lds, 8000), "out of bounds at byte 32000");
}

TEST_CASE("divergence is an error that names the threads and the source line") {
  EmulatorQueue queue = queue_for("gfx942");
  CHECK_DEVICE_ERROR(
      play(queue, Scenario::wave_skips_barrier),
      "ScenarioProbe<f32, scalar, 0, 0> on the gfx942 emulator: workgroup 0: divergent barrier: thread 0 "
      "has finished, but thread 64 waits at the barrier in emulator/probes/scenarios.h:");
  CHECK_DEVICE_ERROR(play(queue, Scenario::lane_skips_barrier), "divergent barrier: thread 64 waits");
  CHECK_DEVICE_ERROR(play(queue, Scenario::waves_at_different_barriers), "divergent barrier: thread 0 waits");
  CHECK_DEVICE_ERROR(
      play(queue, Scenario::lane_skips_permute),
      "divergent wave operation: thread 64 waits at the lane permute in hip/arch/amd_lanes.h:");
  CHECK_DEVICE_ERROR(play(queue, Scenario::lanes_at_different_permutes),
                     "but thread 70 waits at the lane permute");
  CHECK(runs_every_thread(queue, 2));
}

TEST_CASE("a builtin's mode that is not emulated is an error") {
  constexpr int kQuadMode = 0x8000, kXor1 = 1 << 10 | 0x1f;
  EmulatorQueue queue = queue_for("gfx942");
  CHECK_DEVICE_ERROR(play(queue, Scenario::swizzle, kQuadMode), "only ds_swizzle's bit-mask mode");
  CHECK(play(queue, Scenario::swizzle, kXor1)[0] == 1);
}

TEST_CASE("a kernel's fault ends the launch, not the process") {
  struct sigaction before{}, after{};
  sigaction(SIGSEGV, nullptr, &before);
  EmulatorQueue queue = queue_for("gfx942");
  CHECK_DEVICE_ERROR(play(queue, Scenario::read_through_null, 4), "memory fault at address 0x10");
  CHECK_DEVICE_ERROR(play(queue, Scenario::overflow_stack, 1 << 20), "stack overflow");
#ifdef __x86_64__
  CHECK_DEVICE_ERROR(play(queue, Scenario::read_misaligned_vector, 1), "misaligned vector access");
  CHECK_DEVICE_ERROR(play(queue, Scenario::divide_by_zero), "integer division by zero");
#endif
  CHECK(all_equal(play(queue, Scenario::read_misaligned_vector, 4), kUnwritten));
  sigaction(SIGSEGV, nullptr, &after);
  CHECK((after.sa_handler == before.sa_handler));
}

volatile std::sig_atomic_t signals_handled = 0;

TEST_CASE("a signal that is no kernel's fault reaches the handler that was there before") {
  std::vector<char> stack(1 << 18);
  const auto before = std::signal(SIGTRAP, [](int) { signals_handled = signals_handled + 1; });
  {
    const emulator::FaultTrap trap([](const siginfo_t&) { signals_handled = -100; }, stack.data(),
                                   stack.size());
    std::raise(SIGTRAP);
  }
  std::raise(SIGTRAP);
  std::signal(SIGTRAP, before);
  CHECK(signals_handled == 2);
}

TEST_CASE("the error is that of the first workgroup to fail, however many CPU threads run") {
  EmulatorQueue queue = queue_for("gfx942", 0, 3);
  CHECK_DEVICE_ERROR(play(queue, Scenario::fail_from_workgroup, 1500, 2000), "workgroup 1500: thread");
}

TEST_CASE("launch limits") {
  EmulatorQueue queue = queue_for("gfx942"), large = queue_for("gfx950");
  const auto launch = [&](int64_t workgroups, int threads, int lds_bytes) {
    queue.launch({kKernel, workgroups, threads, lds_bytes}, nullptr);
  };
  CHECK_DEVICE_ERROR(launch(1, 64, 0), "has 64 threads, but the kernel is written for 128");
  for (const int threads : {0, 96, 1088})
    CHECK_DEVICE_ERROR(launch(1, threads, 0), "whole waves of 64, up to 1024");
  CHECK_DEVICE_ERROR(launch(-1, kThreads, 0), "has -1 workgroups");
  CHECK_DEVICE_ERROR(launch(int64_t{1} << 31, kThreads, 0), "has 2147483648 workgroups");
  CHECK_DEVICE_ERROR(launch(1, kThreads, -16), "has -16 bytes of LDS");
  CHECK_DEVICE_ERROR(launch(1, kThreads, 65537), "has 65537 bytes of LDS, but the limit is 65536");
  CHECK(all_equal(play(large, Scenario::write_lds, 40959, 2, 163840), kUnwritten));
  CHECK_DEVICE_ERROR(play(large, Scenario::read_lds, 0, 1, 163856), "the limit is 163840");
  CHECK_NOTHROW(queue.launch({{"absent.h", "Absent"}, 0, 0, 0}, nullptr));
}

}  // namespace
}  // namespace hipattn::test
