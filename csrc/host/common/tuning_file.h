// The file of tuned choices. docs/command-line.md has its format.
#pragma once

#include <string>

#include "host/common/tuning.h"

namespace hipattn::host {

// Empty if no variable names a place for it.
std::string tuning_file_path();

// What the device's entries are filed under.
std::string tuning_key(const Device& device);

struct SavedTuning {
  bool has_entry = false;
  NamedChoices choices;
  std::string problem;  // a warning for the user, if the file is stale or damaged
};

SavedTuning read_tuning(const std::string& path, const Device& device);

// What the file should hold once `choices` are saved: their entry, and every other line as it is. Throws
// InvalidArgument if it is not a tuning file of this version.
std::string tuning_file_with(const std::string& path, const Device& device, const NamedChoices& choices);

}  // namespace hipattn::host
