// The choices that `python -m hipattn tune` makes for a device, and how plans read them.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "hipattn/device.h"

namespace hipattn::host {

// `dq` and `dkv` are the two sides of attention's backward.
enum class Tunable : uint8_t { forward, dq, dkv, conv1x1, indexer };

enum class Candidate : uint8_t {
  standard,
  portable,     // in place of a specialized kernel
  short_tiles,  // what small calls run
  alternative,  // the op's unpipelined main loop, or the forward's other tiles
  rocwmma,
};

// The calls that share a choice. All take the matrix path.
struct Choice {
  Tunable kernel;
  int size;  // the bucket of head sizes, or 0
  DType dtype;
};

// The name of a candidate for the name of each choice, as in {"forward-128-bf16", "short"}.
using NamedChoices = std::map<std::string, std::string>;

// A device without matrix units has none.
std::vector<Choice> choices_for(const Device& device);
// The standard one comes first. The build may lack rocWMMA's.
std::vector<Candidate> candidates_for(const Choice& choice, const Device& device);

const char* name_of(Tunable kernel);
const char* name_of(Candidate candidate);
std::string name_of(const Choice& choice);

// The standard one for calls that have no choice.
Candidate tuned_candidate(const Device& device, const Choice& choice);

// The device with these choices and no others. Throws InvalidArgument for a name that it doesn't have.
Device with_choices(Device device, const NamedChoices& choices);

// Devices with the same key share their saved choices.
std::string tuning_key(const Device& device);

// Each candidate's plan for one large call, in words. Choices that were timed with other plans are stale.
std::string candidate_plans(const Device& device);

}  // namespace hipattn::host
