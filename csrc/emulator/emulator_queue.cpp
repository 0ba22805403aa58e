#include <map>
#include <mutex>
#include <tuple>

#include "emulator/grid.h"
#include "emulator/kernel_cache.h"
#include "emulator/options.h"
#include "emulator/workgroup_runner.h"
#include "hipattn/emulator.h"
#include "host/common/checks.h"
#include "host/common/known_targets.h"

namespace hipattn {
namespace {

using host::join;

Device describe_target(std::string_view name, int compute_units) {
  std::string known;
  for (const host::KnownTarget& target : host::kKnownTargets) {
    if (target.emulated_compute_units == 0) continue;
    if (name == target.name) {
      Device device =
          describe_device(name, compute_units > 0 ? compute_units : target.emulated_compute_units);
      device.model = "emulator";
      return device;
    }
    known.append(known.empty() ? "" : ", ").append(target.name);
  }
  throw InvalidArgument(join("target must be one of ", known, ", but is \"", name, "\""));
}

void check_limits(const Launch& launch, Family family) {
  constexpr int64_t kMaxWorkgroups = (int64_t{1} << 31) - 1;
  const int lanes = wave_size(family);
  if (launch.workgroups < 0 || launch.workgroups > kMaxWorkgroups) {
    throw DeviceError(
        join("the launch has ", launch.workgroups, " workgroups, but the limit is ", kMaxWorkgroups));
  }
  if (launch.threads < lanes || launch.threads > emulator::kMaxWorkgroupThreads ||
      launch.threads % lanes != 0) {
    throw DeviceError(join("the launch has ", launch.threads,
                           " threads, but a workgroup must be whole waves of ", lanes, ", up to ",
                           emulator::kMaxWorkgroupThreads, " threads"));
  }
  if (launch.lds_bytes < 0 || launch.lds_bytes > lds_limit(family)) {
    throw DeviceError(
        join("the launch has ", launch.lds_bytes, " bytes of LDS, but the limit is ", lds_limit(family)));
  }
}

// Like an imported module, a kernel stays loaded as it is until the process ends.
const emulator::KernelExport& resident_kernel(const KernelId& kernel, const std::string& target,
                                              const EmulatorOptions& options) {
  static std::mutex mutex;
  const std::tuple key(name_of(kernel), std::string(kernel.header), target, options.cache_dir,
                       options.compiler, options.source_roots, options.extra_flags);
  // It may be in use at exit.
  static auto& resident = *new std::map<std::remove_const_t<decltype(key)>, emulator::LoadedKernel>;
  std::unique_lock lock(mutex);
  if (const auto found = resident.find(key); found != resident.end()) return *found->second;
  lock.unlock();
  emulator::LoadedKernel loaded = emulator::load_kernel(kernel, target, options);
  lock.lock();
  return *resident.try_emplace(key, std::move(loaded)).first->second;
}

// Checks the launch, and calls `use` with its kernel. Errors get the names of the kernel and the target.
template <class Function>
void with_kernel(const Launch& launch, const Device& device, const EmulatorOptions& options, Function use) {
  if (launch.workgroups == 0) return;
  try {
    check_limits(launch, device.family);
    const emulator::KernelExport& kernel = resident_kernel(launch.kernel, device.target, options);
    if (launch.threads != kernel.threads) {
      throw DeviceError(join("the launch has ", launch.threads, " threads, but the kernel is written for ",
                             kernel.threads));
    }
    use(kernel);
  } catch (const DeviceError& error) {
    throw DeviceError(join(name_of(launch.kernel), " on the ", device.target, " emulator: ", error.what()));
  }
}

}  // namespace

EmulatorQueue::EmulatorQueue(std::string_view target, EmulatorOptions options)
    : device_(describe_target(target, options.compute_units)),
      options_(emulator::with_defaults(std::move(options))) {}

void EmulatorQueue::prepare(const Launch& launch) {
  with_kernel(launch, device_, options_, [](const emulator::KernelExport& /*kernel*/) {});
}

void EmulatorQueue::launch(const Launch& launch, const void* args) {
  with_kernel(launch, device_, options_, [&](const emulator::KernelExport& kernel) {
    emulator::BankTally banks{device_.family};
    const bool counts_banks = options_.on_bank_counts && emulator::has_bank_model(device_.family);
    emulator::run_grid({&kernel, args, static_cast<unsigned>(launch.workgroups), wave_size(device_.family),
                        launch.lds_bytes, options_.seed.value_or(0), counts_banks ? &banks : nullptr},
                       options_.threads);
    if (counts_banks) options_.on_bank_counts(launch.kernel, {banks.reads, banks.conflicts});
  });
}

std::vector<std::string> emulated_targets() {
  std::vector<std::string> names;
  for (const host::KnownTarget& target : host::kKnownTargets) {
    if (target.emulated_compute_units > 0) names.emplace_back(target.name);
  }
  return names;
}

}  // namespace hipattn
