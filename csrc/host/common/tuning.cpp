#include "host/common/tuning.h"

#include <algorithm>
#include <iterator>

#include "host/common/checks.h"

namespace hipattn::host {
namespace {

// In the order of Device::tuning.
constexpr Choice kChoices[] = {
    {Tunable::forward, 64, DType::f16},  {Tunable::forward, 64, DType::bf16},
    {Tunable::forward, 128, DType::f16}, {Tunable::forward, 128, DType::bf16},
    {Tunable::forward, 256, DType::f16}, {Tunable::forward, 256, DType::bf16},
    {Tunable::dq, 64, DType::f16},       {Tunable::dq, 64, DType::bf16},
    {Tunable::dq, 128, DType::f16},      {Tunable::dq, 128, DType::bf16},
    {Tunable::dkv, 64, DType::f16},      {Tunable::dkv, 64, DType::bf16},
    {Tunable::dkv, 128, DType::f16},     {Tunable::dkv, 128, DType::bf16},
    {Tunable::conv1x1, 0, DType::f16},   {Tunable::conv1x1, 0, DType::bf16},
    {Tunable::indexer, 128, DType::f16}, {Tunable::indexer, 128, DType::bf16},
};
static_assert(std::size(kChoices) <= std::tuple_size_v<decltype(Device::tuning)>);

template <class Items>
auto find_named(const Items& items, const std::string& name) {
  return std::find_if(items.begin(), items.end(), [&](const auto& item) { return name_of(item) == name; });
}

}  // namespace

std::vector<Choice> choices_for(const Device& device) {
  if (!has_matrix_product(device.family, DType::f16)) return {};
  return {std::begin(kChoices), std::end(kChoices)};
}

std::vector<Candidate> candidates_for(const Choice& choice, const Device& device) {
  if (choice.kernel == Tunable::indexer)
    return {Candidate::standard, Candidate::alternative, Candidate::rocwmma};
  std::vector<Candidate> candidates{Candidate::standard};
  if (device.is_specialized) candidates.push_back(Candidate::portable);
  if (choice.kernel == Tunable::forward || choice.kernel == Tunable::conv1x1) {
    candidates.push_back(Candidate::short_tiles);
  }
  if (choice.size <= 128) candidates.push_back(Candidate::alternative);
  return candidates;
}

const char* name_of(Tunable kernel) {
  constexpr const char* kNames[] = {"forward", "dq", "dkv", "conv1x1", "indexer"};
  return kNames[static_cast<int>(kernel)];
}

const char* name_of(Candidate candidate) {
  // Tuning files hold these names.
  constexpr const char* kNames[] = {"default", "no-wgmma", "short", "alternative", "rocwmma"};
  return kNames[static_cast<int>(candidate)];
}

std::string name_of(const Choice& choice) {
  return join(name_of(choice.kernel), choice.size > 0 ? "-" + std::to_string(choice.size) : "", "-",
              choice.dtype);
}

Candidate tuned_candidate(const Device& device, const Choice& choice) {
  for (size_t index = 0; index < std::size(kChoices); ++index) {
    const auto& [kernel, size, dtype] = kChoices[index];
    if (kernel == choice.kernel && size == choice.size && dtype == choice.dtype) {
      return static_cast<Candidate>(device.tuning[index]);
    }
  }
  return Candidate::standard;
}

std::string tuning_key(const Device& device) {
  return device.target + ", " + std::to_string(device.compute_units) + " units, " + device.model;
}

Device with_choices(Device device, const NamedChoices& choices) {
  device.tuning = {};
  const std::vector<Choice> known = choices_for(device);
  for (const auto& [choice_name, candidate_name] : choices) {
    const auto choice = find_named(known, choice_name);
    require(choice != known.end(), device.target, " has no choice \"", choice_name, "\"");
    const std::vector<Candidate> candidates = candidates_for(*choice, device);
    const auto candidate = find_named(candidates, candidate_name);
    require(candidate != candidates.end(), choice_name, " has no candidate \"", candidate_name, "\" on ",
            device.target);
    device.tuning[choice - known.begin()] = static_cast<uint8_t>(*candidate);
  }
  return device;
}

}  // namespace hipattn::host
