#include "emulator/sources.h"

#include <sys/stat.h>

#include <algorithm>
#include <cstdio>
#include <memory>
#include <set>
#include <utility>

#include "hipattn/error.h"

namespace hipattn::emulator {
namespace {

using FileId = std::pair<dev_t, ino_t>;

std::optional<FileId> identify(const std::string& path) {
  struct stat status{};
  if (stat(path.c_str(), &status) != 0 || !S_ISREG(status.st_mode)) return std::nullopt;
  return FileId{status.st_dev, status.st_ino};
}

// Removes `token`, and the blanks on both sides of it, from the front of `line`.
bool consume(std::string_view& line, std::string_view token) {
  const auto skip_blanks = [&] { line.remove_prefix(std::min(line.find_first_not_of(" \t"), line.size())); };
  skip_blanks();
  if (line.substr(0, token.size()) != token) return false;
  line.remove_prefix(token.size());
  skip_blanks();
  return true;
}

struct Include {
  std::string header;
  bool quoted;
};

std::vector<Include> includes_in(std::string_view text, const std::string& path) {
  std::vector<Include> includes;
  while (!text.empty()) {
    std::string_view line = text.substr(0, text.find('\n'));
    text.remove_prefix(std::min(line.size() + 1, text.size()));
    if (!consume(line, "#") || !consume(line, "include")) continue;
    const bool quoted = consume(line, "\"");
    if (!quoted && !consume(line, "<")) {
      throw DeviceError(path + " includes `" + std::string(line) +
                        "`, but the emulator's cache can follow only #include \"name\" and #include <name>");
    }
    includes.push_back({std::string(line.substr(0, line.find(quoted ? '"' : '>'))), quoted});
  }
  return includes;
}

}  // namespace

Digest& Digest::add(std::string_view piece) {
  constexpr __uint128_t kPrime = __uint128_t{1} << 88 | 0x13b;
  for (const char byte : piece) state_ = (state_ ^ static_cast<unsigned char>(byte)) * kPrime;
  state_ = (state_ ^ (256 + piece.size())) * kPrime;
  return *this;
}

std::string Digest::hex() const {
  std::string digits;
  for (int shift = 124; shift >= 0; shift -= 4) digits += "0123456789abcdef"[state_ >> shift & 15];
  return digits;
}

std::optional<std::string> read_file(const std::string& path) {
  const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(path.c_str(), "rbe"), std::fclose);
  if (!file) return std::nullopt;
  std::string text;
  char buffer[1 << 14];
  while (std::feof(file.get()) == 0) {
    text.append(buffer, std::fread(buffer, 1, sizeof buffer, file.get()));
    if (std::ferror(file.get()) != 0) return std::nullopt;
  }
  return text;
}

Sources::Sources(const std::vector<std::string>& roots) {
  for (const std::string& root : roots) {
    for (const char* folder : {"/emulator/device", "/include", ""}) include_dirs_.push_back(root + folder);
  }
}

std::optional<std::string> Sources::search(const std::string& header) const {
  for (const std::string& dir : include_dirs_) {
    if (std::string path = dir + "/" + header; identify(path)) return path;
  }
  return std::nullopt;
}

std::string Sources::find(const std::string& header) const {
  if (std::optional<std::string> path = search(header)) return *path;
  std::string message = "the header " + header + " is in none of the emulator's source folders:";
  for (const std::string& dir : include_dirs_) message += "\n  " + dir;
  throw DeviceError(include_dirs_.empty() ? message + " source_roots is empty" : message);
}

void Sources::digest(const std::vector<std::string>& paths, Digest& digest) const {
  std::vector<std::string> pending = paths;
  std::set<std::optional<FileId>> seen;
  while (!pending.empty()) {
    const std::string path = std::move(pending.back());
    pending.pop_back();
    const std::optional<std::string> text = read_file(path);
    if (!text) throw DeviceError("the emulator can't read " + path);
    if (!seen.insert(identify(path)).second) continue;
    digest.add(*text);
    for (const Include& include : includes_in(*text, path)) {
      const std::string beside = path.substr(0, path.rfind('/') + 1) + include.header;
      // A header in no root is the compiler's, or belongs to another platform's branch.
      const auto found = include.quoted && identify(beside) ? beside : search(include.header);
      if (found) pending.push_back(*found);
    }
  }
}

}  // namespace hipattn::emulator
