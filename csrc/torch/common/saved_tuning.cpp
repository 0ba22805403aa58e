#include "torch/common/saved_tuning.h"

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <atomic>
#include <list>

#include "host/common/tuning.h"

namespace hipattn::ops {
namespace {

namespace py = pybind11;

// The GIL guards it.
struct Known {
  std::list<Device> devices;  // never shrinks: a call in another thread may hold any of them
  std::map<std::string, const Device*> by_key;
};

Known& known() {
  static auto& known = *new Known;  // may be in use at exit
  return known;
}

// Spares a GPU's later calls the GIL. torch's device indices have 7 bits.
std::array<std::atomic<const Device*>, 128> gpus{};

}  // namespace

const Device& with_saved_tuning(const Device& device, std::optional<int> gpu_index) {
  if (const Device* tuned = gpu_index ? gpus.at(*gpu_index).load() : nullptr) return *tuned;
  const py::gil_scoped_acquire gil;
  const std::string key = host::tuning_key(device);
  if (const auto found = known().by_key.find(key); found != known().by_key.end()) {
    if (gpu_index) gpus.at(*gpu_index) = found->second;
    return *found->second;
  }
  const py::object saved = py::module_::import("hipattn._tuning").attr("read")(gpu_index);
  const auto [choices, problem] = saved.cast<std::pair<std::optional<host::NamedChoices>, py::str>>();
  const Device& tuned =
      known().devices.emplace_back(host::with_choices(device, choices.value_or(host::NamedChoices())));
  // The warning comes last, so that where warnings are errors, the next call runs.
  if (known().by_key.emplace(key, &tuned).second && py::len(problem) > 0)
    py::module_::import("warnings").attr("warn")(problem);
  return tuned;
}

void forget_saved_tuning() {
  known().by_key.clear();
  for (std::atomic<const Device*>& slot : gpus) slot = nullptr;
}

}  // namespace hipattn::ops
