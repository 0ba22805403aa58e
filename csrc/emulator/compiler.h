// The command that compiles one kernel for one target.
#pragma once

#include <string>
#include <vector>

#include "hipattn/emulator.h"

namespace hipattn::emulator {

// Splits at blanks.
std::vector<std::string> words_of(const std::string& text);

// In hexadecimal, and always kDigestLength long. It guards against accidents, not against forgery.
inline constexpr size_t kDigestLength = 2 * sizeof(size_t);
std::string digest_of(const std::string& text);

class Compilation {
 public:
  // `options` has its defaults filled in. Throws DeviceError if a header is missing.
  Compilation(const KernelId& kernel, const std::string& target, const EmulatorOptions& options);

  // A digest of the compiler's version, the flags and the preprocessed source, and of no path. This and `run`
  // throw DeviceError with the compiler's messages.
  std::string key() const;
  void run(const std::string& output_path) const;

 private:
  std::vector<std::string> command(const std::vector<std::string>& last_arguments) const;

  std::vector<std::string> compiler_, paths_, flags_;
};

}  // namespace hipattn::emulator
