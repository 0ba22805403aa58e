#include "host/tuning_file.h"

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <fstream>
#include <optional>

#include "host/checks.h"

namespace hipattn::host {
namespace {

constexpr std::string_view kTitle = "hipattn tuning ";
constexpr std::string_view kVersion = "1";
constexpr char kSeparator = '|';
constexpr int kMostBytes = 1 << 20;

struct Entry {
  std::string key, digest;
  NamedChoices choices;
};

struct Contents {
  std::vector<Entry> entries;
  std::string fault;
};

std::vector<std::string> words_of(const std::string& text) {
  std::istringstream stream(text);
  std::vector<std::string> words;
  for (std::string word; stream >> word;) words.push_back(word);
  return words;
}

std::string with_single_spaces(const std::string& text) {
  std::string spaced;
  for (const std::string& word : words_of(text)) spaced += (spaced.empty() ? "" : " ") + word;
  return spaced;
}

std::optional<Entry> parse_entry(const std::string& line) {
  if (std::count(line.begin(), line.end(), kSeparator) != 2) return std::nullopt;
  const size_t first = line.find(kSeparator);
  const size_t last = line.rfind(kSeparator);
  Entry entry{with_single_spaces(line.substr(0, first)),
              with_single_spaces(line.substr(first + 1, last - first - 1)),
              {}};
  if (entry.key.empty() || entry.digest.empty()) return std::nullopt;
  for (const std::string& word : words_of(line.substr(last + 1))) {
    const size_t sign = word.find('=');
    if (sign == std::string::npos) return std::nullopt;
    entry.choices[word.substr(0, sign)] = word.substr(sign + 1);
  }
  return entry;
}

std::string line_of(const Entry& entry) {
  std::string line = join(entry.key, " ", kSeparator, " ", entry.digest, " ", kSeparator);
  for (const auto& [choice, candidate] : entry.choices) line += join(" ", choice, "=", candidate);
  return line + "\n";
}

bool is_forbidden(const std::string& path) { return !std::ifstream(path) && errno == EACCES; }

Contents read_contents(const std::string& path) {
  std::ifstream stream(path, std::ios::binary);
  if (!stream) {
    // A closed folder, such as another user's home, forbids every name and need hold no file.
    const bool exists = is_forbidden(path) && !is_forbidden(path + ".absent");
    return {{}, exists ? "can't be read" : ""};
  }
  std::string text(kMostBytes, '\0');
  stream.read(text.data(), kMostBytes);
  if (stream.bad()) return {{}, "can't be read"};
  if (!stream.eof()) return {{}, "is damaged: it is far too large"};
  text.resize(stream.gcount());

  std::istringstream file(text);
  std::string line;
  std::getline(file, line);
  line = with_single_spaces(line);
  if (file.eof() || line.rfind(kTitle, 0) != 0) return {{}, "is damaged in line 1"};
  if (line.substr(kTitle.size()) != kVersion) return {{}, "has the format of another version of hipattn"};

  Contents contents;
  for (int number = 2; std::getline(file, line); ++number) {
    if (words_of(line).empty()) continue;
    // A line without its end may have been cut short.
    if (std::optional<Entry> entry = file.eof() ? std::nullopt : parse_entry(line)) {
      contents.entries.push_back(std::move(*entry));
    } else if (contents.fault.empty()) {
      contents.fault = join("is damaged in line ", number);
    }
  }
  return contents;
}

}  // namespace

std::string tuning_file_path() {
  constexpr std::pair<const char*, const char*> kPlaces[] = {{"HIPATTN_TUNING_FILE", ""},
                                                             {"XDG_CONFIG_HOME", "/hipattn/tuning.txt"},
                                                             {"LOCALAPPDATA", "/hipattn/tuning.txt"},
                                                             {"HOME", "/.config/hipattn/tuning.txt"}};
  for (const auto& [variable, rest] : kPlaces) {
    const char* value = std::getenv(variable);
    if (value != nullptr && *value != '\0') return std::string(value) + rest;
  }
  return "";
}

std::string tuning_key(const Device& device) {
  std::string key = join(device.target, ", ", std::to_string(device.compute_units), " units, ", device.model);
  std::replace(key.begin(), key.end(), kSeparator, ' ');
  return with_single_spaces(key);
}

SavedTuning read_tuning(const std::string& path, const Device& device) {
  // Where nothing can be tuned, no run of `tune` would end a warning.
  if (choices_for(device).empty()) return {};
  const auto refuse = [&](const std::string& fault) {
    return SavedTuning{false,
                       {},
                       join("hipattn uses its default kernels, because ", path, " ", fault,
                            ". Run `python -m hipattn tune` to write it again, or delete it.")};
  };
  const Contents contents = read_contents(path);
  if (!contents.fault.empty()) return refuse(contents.fault);

  const std::string key = tuning_key(device);
  const auto is_for_device = [&](const Entry& entry) { return entry.key == key; };
  if (std::none_of(contents.entries.begin(), contents.entries.end(), is_for_device)) return {};
  const std::string digest = digest_of_candidates(device);
  for (const Entry& entry : contents.entries) {
    if (!is_for_device(entry) || entry.digest != digest) continue;
    try {
      with_choices(device, entry.choices);
    } catch (const InvalidArgument&) {
      return refuse(join("is damaged: it names an unknown choice for ", key));
    }
    return {true, entry.choices, ""};
  }
  return refuse(join("was tuned for ", key, " with the kernels of another build"));
}

std::string tuning_file_with(const std::string& path, const Device& device, const NamedChoices& choices) {
  with_choices(device, choices);
  const Entry own{tuning_key(device), digest_of_candidates(device), choices};
  std::string text = join(kTitle, kVersion, "\n");
  // Another build's entry for this device stays too: two environments may share the file.
  for (const Entry& entry : read_contents(path).entries) {
    if (entry.key != own.key || entry.digest != own.digest) text += line_of(entry);
  }
  return text + line_of(own);
}

}  // namespace hipattn::host
