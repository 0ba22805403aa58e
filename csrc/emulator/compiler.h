// The command that compiles one kernel for one target.
#pragma once

#include <string>
#include <vector>

#include "emulator/sources.h"
#include "hipattn/emulator.h"

namespace hipattn::emulator {

// Splits at blanks.
std::vector<std::string> words_of(const std::string& text);

class Compilation {
 public:
  // `options` has its defaults filled in. Throws DeviceError if a header is missing.
  Compilation(const KernelId& kernel, const std::string& target, const EmulatorOptions& options);

  // A digest of all that decides the result, and of no path. Reads the sources anew each time.
  std::string key() const;

  // Throws DeviceError with the compiler's messages.
  void run(const std::string& output_path) const;

 private:
  Sources sources_;
  std::vector<std::string> headers_;
  std::vector<std::string> compiler_;
  std::vector<std::string> flags_;
};

}  // namespace hipattn::emulator
