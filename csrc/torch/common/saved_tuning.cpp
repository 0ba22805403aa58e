#include "torch/common/saved_tuning.h"

#include <c10/util/Exception.h>

#include <atomic>
#include <list>
#include <mutex>
#include <set>

#include "host/common/tuning_file.h"

namespace hipattn::ops {
namespace {

struct Known {
  std::mutex mutex;
  std::list<Device> devices;  // never shrinks: a call in another thread may hold any of them
  std::map<std::string, const Device*> by_key;
  std::set<std::string> warnings;
};

Known& known() {
  static auto& known = *new Known;  // may be in use at exit
  return known;
}

// torch's device indices have 7 bits.
std::array<std::atomic<const Device*>, 128> gpus{};

}  // namespace

const Device& with_saved_tuning(const Device& device) {
  std::unique_lock lock(known().mutex);
  const Device*& slot = known().by_key[host::tuning_key(device)];
  if (slot != nullptr) return *slot;
  const host::SavedTuning saved = host::read_tuning(host::tuning_file_path(), device);
  const Device& tuned = known().devices.emplace_back(host::with_choices(device, saved.choices));
  slot = &tuned;
  const bool warns = !saved.problem.empty() && known().warnings.insert(saved.problem).second;
  lock.unlock();
  if (warns) {
    TORCH_WARN(saved.problem);
  }
  return tuned;
}

const Device& with_saved_tuning(const Device& gpu, int index) {
  std::atomic<const Device*>& slot = gpus.at(index);
  const Device* tuned = slot.load();
  if (tuned == nullptr) slot = tuned = &with_saved_tuning(gpu);
  return *tuned;
}

void forget_saved_tuning() {
  const std::lock_guard lock(known().mutex);
  known().by_key.clear();
  known().warnings.clear();
  for (std::atomic<const Device*>& slot : gpus) slot = nullptr;
}

}  // namespace hipattn::ops
