// Runs another program, and waits for it.
#pragma once

#include <string>
#include <vector>

namespace hipattn::emulator {

struct ProcessResult {
  bool succeeded = false;
  std::string output;  // stdout and stderr, or why the program did not start or finish
};

ProcessResult run_process(const std::vector<std::string>& command);

}  // namespace hipattn::emulator
