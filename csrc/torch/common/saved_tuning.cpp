#include "torch/common/saved_tuning.h"

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <atomic>
#include <list>
#include <mutex>
#include <optional>

#include "host/common/tuning.h"

namespace hipattn::ops {
namespace {

struct Known {
  std::mutex mutex;
  std::list<Device> devices;  // never shrinks: a call in another thread may hold any of them
  std::map<std::string, const Device*> by_key;
};

Known& known() {
  static auto& known = *new Known;  // may be in use at exit
  return known;
}

// torch's device indices have 7 bits.
std::array<std::atomic<const Device*>, 128> gpus{};

host::NamedChoices read_file(std::optional<int> gpu_index) {
  const pybind11::gil_scoped_acquire gil;
  return pybind11::module_::import("hipattn._tuning").attr("load")(gpu_index).cast<host::NamedChoices>();
}

const Device& tuned_device(const Device& device, std::optional<int> gpu_index) {
  std::unique_lock lock(known().mutex);
  const std::string key = host::tuning_key(device);
  if (const auto found = known().by_key.find(key); found != known().by_key.end()) return *found->second;
  lock.unlock();  // A thread that holds the GIL may be waiting for it.
  Device tuned = host::with_choices(device, read_file(gpu_index));
  lock.lock();
  return *known().by_key.emplace(key, &known().devices.emplace_back(std::move(tuned))).first->second;
}

}  // namespace

const Device& with_saved_tuning(const Device& device) { return tuned_device(device, std::nullopt); }

const Device& with_saved_tuning(const Device& gpu, int index) {
  std::atomic<const Device*>& slot = gpus.at(index);
  const Device* tuned = slot.load();
  if (tuned == nullptr) slot = tuned = &tuned_device(gpu, index);
  return *tuned;
}

void forget_saved_tuning() {
  const std::lock_guard lock(known().mutex);
  known().by_key.clear();
  for (std::atomic<const Device*>& slot : gpus) slot = nullptr;
}

}  // namespace hipattn::ops
