#include "emulator/process.h"

#include <sys/wait.h>

#include <cerrno>
#include <cstdio>
#include <cstring>

namespace hipattn::emulator {

ProcessResult run_process(const std::vector<std::string>& command) {
  std::string line = "exec </dev/null 2>&1";
  for (const std::string& word : command) {
    line += " '";
    for (const char letter : word) line += letter == '\'' ? "'\\''" : std::string(1, letter);
    line += "'";
  }
  FILE* pipe = popen(line.c_str(), "re");  // NOLINT(bugprone-command-processor): every word is quoted
  if (pipe == nullptr) return {false, std::string(std::strerror(errno)) + "\n"};
  std::string output;
  char buffer[4096];
  while (std::feof(pipe) == 0 && (std::ferror(pipe) == 0 || errno == EINTR))
    output.append(buffer, std::fread(buffer, 1, sizeof buffer, pipe));
  const int status = pclose(pipe);
  // A caller that ignores SIGCHLD leaves no status to collect. That reads as success, so check the results.
  if (status == -1) return {true, output};
  if (WIFSIGNALED(status)) output += std::string("ended by a signal: ") + strsignal(WTERMSIG(status)) + "\n";
  return {status == 0, output};
}

}  // namespace hipattn::emulator
