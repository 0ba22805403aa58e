#include "host/common/tuning_file.h"

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <fstream>
#include <optional>
#include <utility>

#include "host/common/checks.h"

namespace hipattn::host {
namespace {

constexpr std::string_view kTitle = "hipattn tuning ";
constexpr std::string_view kVersion = "1";
constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
constexpr char kSeparator = '|';
constexpr char kComment = '#';
constexpr int kMostBytes = 1 << 20;

struct Entry {
  std::string key, digest;
  NamedChoices choices;
  std::string comment;
};

struct Line {
  std::string text;  // as in the file, without its "\n"
  std::optional<Entry> entry;
};

struct Contents {
  std::vector<Line> lines;
  bool has_title = false;
  int first_damaged_line = 0;
  std::string fault;  // why the file can be neither used nor added to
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
  const size_t first = line.find(kSeparator);
  const size_t second = line.find(kSeparator, first + 1);
  if (second == std::string::npos) return std::nullopt;
  const size_t end = std::min(line.find(kComment, second), line.size());
  Entry entry{with_single_spaces(line.substr(0, first)),
              with_single_spaces(line.substr(first + 1, second - first - 1)),
              {},
              with_single_spaces(line.substr(end))};
  if (entry.key.empty() || entry.digest.empty()) return std::nullopt;
  for (const std::string& word : words_of(line.substr(second + 1, end - second - 1))) {
    const size_t sign = word.find('=');
    if (sign == std::string::npos) return std::nullopt;
    entry.choices[word.substr(0, sign)] = word.substr(sign + 1);
  }
  return entry;
}

std::string line_of(const Entry& entry) {
  std::string line = join(entry.key, " ", kSeparator, " ", entry.digest, " ", kSeparator);
  for (const auto& [choice, candidate] : entry.choices) line += join(" ", choice, "=", candidate);
  return entry.comment.empty() ? line : join(line, " ", entry.comment);
}

bool has_choices(const Device& device, const NamedChoices& choices) {
  try {
    with_choices(device, choices);
  } catch (const InvalidArgument&) {
    return false;
  }
  return true;
}

// The first release wrote a digest as a bare 64-bit number. Every candidate that it names still exists.
bool is_from_first_release(const Entry& entry) {
  return entry.digest.size() >= 12 && entry.digest.find_first_not_of("0123456789abcdef") == std::string::npos;
}

Contents unusable(const char* fault) { return {{}, false, 0, fault}; }

Contents parse_contents(const std::string& text) {
  Contents contents;
  std::istringstream file(text);
  for (std::string line; std::getline(file, line);) {
    const bool has_mark = line.rfind(kByteOrderMark, 0) == 0;
    const std::string words = with_single_spaces(line.substr(has_mark ? kByteOrderMark.size() : 0));
    std::optional<Entry>& entry = contents.lines.emplace_back(Line{line, std::nullopt}).entry;
    if (words.empty() || words.front() == kComment) continue;
    if (words == join(kTitle, kVersion)) {
      contents.has_title = true;
    } else if (words.rfind(kTitle, 0) == 0 && words_of(words).size() == 3) {
      return unusable("has the format of another version of hipattn");
    } else if (!contents.has_title) {
      return unusable("does not start with the line `hipattn tuning 1`, in UTF-8");
    } else {
      entry = parse_entry(words);
      if (!entry && contents.first_damaged_line == 0) {
        contents.first_damaged_line = static_cast<int>(contents.lines.size());
      }
    }
  }
  return contents;
}

std::string advice_for(const std::string& path, const std::string& fault) {
  return join(path, " ", fault,
              ". Move it away or set HIPATTN_TUNING_FILE, and run `python -m hipattn tune` again.");
}

bool is_forbidden(const std::string& path) { return !std::ifstream(path) && errno == EACCES; }

Contents read_contents(const std::string& path) {
  std::ifstream stream(path, std::ios::binary);
  if (!stream) {
    // A closed folder, such as another user's home, forbids every name and need hold no file.
    const bool exists = is_forbidden(path) && !is_forbidden(path + ".absent");
    return exists ? unusable("can't be read") : Contents{};
  }
  std::string text(kMostBytes, '\0');
  stream.read(text.data(), kMostBytes);
  if (stream.bad()) return unusable("can't be read");
  if (!stream.eof()) return unusable("is far too large");
  text.resize(stream.gcount());
  return parse_contents(text);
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
  const auto defaults = [](const std::string& reason) {
    return SavedTuning{false, {}, "hipattn uses its default kernels, because " + reason};
  };
  const auto outdated = [&](const auto&... fault) {
    return defaults(join(path, " ", fault..., ". Run `python -m hipattn tune` to write this device's line."));
  };
  const Contents contents = read_contents(path);
  if (!contents.fault.empty()) return defaults(advice_for(path, contents.fault));

  const std::string key = tuning_key(device);
  std::string digest;  // takes a plan for each candidate, so only a tuned device pays for it
  std::optional<NamedChoices> inherited;
  for (const auto& [text, entry] : contents.lines) {
    if (!entry || entry->key != key) continue;
    if (digest.empty()) digest = digest_of_candidates(device);
    if (is_from_first_release(*entry) && has_choices(device, entry->choices)) inherited = entry->choices;
    if (entry->digest != digest) continue;
    if (!has_choices(device, entry->choices)) return outdated("names an unknown choice for ", key);
    return {true, entry->choices, ""};
  }
  if (inherited) return {true, *inherited, ""};
  if (!digest.empty()) return outdated("was tuned for ", key, " with the kernels of another build");
  // That line may have been this device's.
  if (contents.first_damaged_line != 0) return outdated("is damaged in line ", contents.first_damaged_line);
  return {};
}

std::string tuning_file_with(const std::string& path, const Device& device, const NamedChoices& choices) {
  with_choices(device, choices);
  const Contents contents = read_contents(path);
  if (!contents.fault.empty()) throw InvalidArgument(advice_for(path, contents.fault));
  const std::string first = contents.lines.empty() ? "" : contents.lines.front().text;
  const std::string line_end = !first.empty() && first.back() == '\r' ? "\r\n" : "\n";

  Entry own{tuning_key(device), digest_of_candidates(device), choices, ""};
  bool is_written = false;
  std::string result;
  for (const auto& [text, entry] : contents.lines) {
    // Another build's entry for this device stays too: two environments may share the file.
    if (!entry || entry->key != own.key || entry->digest != own.digest) {
      result += text + (!text.empty() && text.back() == '\r' ? "\n" : line_end);
    } else if (is_written || !has_choices(device, entry->choices)) {
      result += join(kComment, " ", line_of(*entry), line_end);  // No call has used it.
    } else {
      own.comment = entry->comment;
      result += line_of(own) + line_end;
      is_written = true;
    }
  }
  if (!contents.has_title) result += join(kTitle, kVersion, line_end);
  return is_written ? result : result + line_of(own) + line_end;
}

}  // namespace hipattn::host
