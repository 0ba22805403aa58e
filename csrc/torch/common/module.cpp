// hipattn._C: the build, devices, tuning, and the calling thread's switches. Importing it registers the ops.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "emulator/options.h"
#include "hipattn/emulator.h"
#include "hipattn/tensor.h"
#include "hipattn_build_config.h"
#include "host/common/overlap.h"
#include "host/common/tuning.h"
#include "torch/common/emulator_history.h"
#include "torch/common/saved_tuning.h"
#include "torch/common/thread_state.h"
#include "torch/patch/module.h"

namespace hipattn::ops {
namespace {

namespace py = pybind11;
using py::literals::operator""_a;

py::dict to_dict(const Device& device) {
  return py::dict("target"_a = device.target, "family"_a = name_of(device.family),
                  "wave_size"_a = wave_size(device.family), "compute_units"_a = device.compute_units,
                  "has_rocwmma"_a = device.has_rocwmma);
}

py::dict to_dict(const char* op, const Device& device, const Explanation& plan) {
  py::list launches;
  for (const Launch& launch : plan.launches) {
    launches.append(
        py::make_tuple(name_of(launch.kernel), launch.workgroups, launch.threads, launch.lds_bytes));
  }
  py::dict passed_over;
  for (const auto& [path, reason] : plan.passed_over) passed_over[name_of(path)] = reason;
  return py::dict("op"_a = op, "target"_a = device.target, "path"_a = name_of(plan.path),
                  "launches"_a = launches, "tiles"_a = plan.tiles, "workspace_bytes"_a = plan.workspace_bytes,
                  "passed_over"_a = passed_over, "unsupported"_a = plan.unsupported);
}

Device gpu_at([[maybe_unused]] int index) {
#if HIPATTN_WITH_GPU
  return GpuQueue(index, nullptr).device();
#else
  throw DeviceError("hipattn was built without GPU code: " HIPATTN_CPU_REASON);
#endif
}

std::optional<py::dict> emulated_device() {
  const auto& emulator = thread_state().emulator;
  return emulator ? std::optional(to_dict(emulator->device())) : std::nullopt;
}

void set_emulator(const std::optional<std::string>& target, const std::string& source_root,
                  int compute_units) {
  EmulatorOptions options;
  options.compute_units = compute_units;
  options.source_roots = {source_root};
  thread_state().emulator = target ? std::make_shared<EmulatorQueue>(*target, std::move(options)) : nullptr;
  note_emulator(0);
}

// `plans` is None, or a list that the caller keeps alive.
void record_plans_in(py::handle plans) {
  thread_state().record_plan = nullptr;
  if (plans.is_none()) return;
  thread_state().record_plan = [plans](const char* op, const Device& device, const Explanation& plan) {
    const py::gil_scoped_acquire gil;
    plans.attr("append")(to_dict(op, device, plan));
  };
}

// A tensor's name, address, element size, shape and strides.
using Layout = std::tuple<std::string, int64_t, int64_t, std::vector<int64_t>, std::vector<int64_t>>;

std::vector<host::Footprint> footprints_of(const std::vector<Layout>& layouts) {
  std::vector<host::Footprint> footprints;
  for (const auto& [name, address, element_bytes, size, stride] : layouts) {
    host::Footprint& footprint =
        footprints.emplace_back(host::Footprint{name.c_str(), address, element_bytes});
    for (size_t dim = 0; dim < size.size(); ++dim) {
      footprint.size.at(dim) = size[dim];
      footprint.stride.at(dim) = stride.at(dim);
    }
  }
  return footprints;
}

// A GPU's index, or nothing for this thread's emulator.
using GpuIndex = std::optional<int>;

Device device_at(GpuIndex gpu) {
  if (gpu) return gpu_at(*gpu);
  if (!thread_state().emulator) throw InvalidArgument("this thread emulates no target");
  return thread_state().emulator->device();
}

py::list tuning_choices(GpuIndex gpu) {
  const Device device = device_at(gpu);
  py::list choices;
  for (const host::Choice& choice : host::choices_for(device)) {
    py::list candidates;
    for (const host::Candidate each : host::candidates_for(choice, device)) candidates.append(name_of(each));
    choices.append(py::make_tuple(name_of(choice), name_of(choice.kernel), choice.size, name_of(choice.dtype),
                                  candidates));
  }
  return choices;
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  module.attr("BACKEND") = HIPATTN_BACKEND;
  module.attr("TARGETS") = HIPATTN_TARGETS;
  module.attr("ROCWMMA_TARGETS") = HIPATTN_ROCWMMA_TARGETS;
  module.attr("CPU_REASON") = HIPATTN_CPU_REASON;

  module.def("gpu_device", [](int index) { return to_dict(gpu_at(index)); });
  module.def("emulated_device", &emulated_device);
  module.def("emulated_targets", &emulated_targets);
  module.def("emulator_settings", [] {
    const EmulatorOptions options = emulator::with_defaults({});
    return std::pair(options.compiler, options.cache_dir);
  });
  module.def("set_emulator", &set_emulator, "target"_a, "source_root"_a, "compute_units"_a = 0);
  module.def("note_emulator", &note_emulator);
  module.def("emulated_target_of_forward", &emulated_target_of_forward);
  module.def("exchange_path", [](const std::string& name) {
    return name_of(std::exchange(thread_state().path, path_named(name)));
  });
  module.def("record_plans_in", &record_plans_in);
  module.def("require_own_memory", [](const std::vector<Layout>& written, const std::vector<Layout>& read) {
    host::require_own_memory(footprints_of(written), footprints_of(read));
  });
  module.def("tuning_choices", &tuning_choices);
  module.def("set_trial", [](GpuIndex gpu, const std::optional<host::NamedChoices>& choices) {
    thread_state().trial =
        choices ? std::optional(host::with_choices(device_at(gpu), *choices)) : std::nullopt;
  });
  module.def("tuning_key", [](GpuIndex gpu) { return host::tuning_key(device_at(gpu)); });
  module.def("candidate_plans", [](GpuIndex gpu) { return host::candidate_plans(device_at(gpu)); });
  module.def("forget_saved_tuning", &forget_saved_tuning);
  define_patch(module);
}

}  // namespace hipattn::ops
