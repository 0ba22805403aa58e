// Finds a kernel's source files and digests them, without running the preprocessor.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace hipattn::emulator {

// 128-bit FNV-1a. It guards against accidents, not against forgery.
class Digest {
 public:
  static constexpr size_t kHexDigits = 32;

  // Pieces are delimited: "ab", "c" and "a", "bc" differ.
  Digest& add(std::string_view piece);
  std::string hex() const;

 private:
  __uint128_t state_ = __uint128_t{0x6c62272e07bb0142} << 64 | 0x62b821756295c58d;
};

std::optional<std::string> read_file(const std::string& path);

class Sources {
 public:
  explicit Sources(const std::vector<std::string>& roots);

  const std::vector<std::string>& include_dirs() const { return include_dirs_; }

  // Throws DeviceError if no root has the header.
  std::string find(const std::string& header) const;

  // Adds the text of these files and of all that they include from the roots, but none of their paths.
  // Conditions are not evaluated, so it takes in too much, never too little.
  void digest(const std::vector<std::string>& paths, Digest& digest) const;

 private:
  std::optional<std::string> search(const std::string& header) const;

  std::vector<std::string> include_dirs_;
};

}  // namespace hipattn::emulator
