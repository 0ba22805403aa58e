#include "emulator/compiler.h"

#include <sys/utsname.h>
#include <unistd.h>

#include <algorithm>
#include <iomanip>

#include "emulator/process.h"
#include "hipattn/tensor.h"
#include "host/common/checks.h"

namespace hipattn::emulator {
namespace {

using host::join;

constexpr const char* kCompilerAdvice = "The emulator needs g++ 12 or newer: install it, or name it in CXX.";

// A path may hold blanks, and CXX may hold a command such as "ccache g++".
std::vector<std::string> command_of(const std::string& compiler) {
  const std::vector<std::string> words = words_of(compiler);
  return words.empty() || access(compiler.c_str(), X_OK) == 0 ? std::vector{compiler} : words;
}

// The compiler's version and the host's architecture. The program's name is left out: c++ is often g++.
std::string identity_of(const std::vector<std::string>& compiler) {
  std::vector<std::string> command = compiler;
  command.emplace_back("--version");
  const ProcessResult version = run_process(command);
  if (!version.succeeded) {
    throw DeviceError(
        join("can't run the compiler \"", compiler[0], "\": ", version.output, kCompilerAdvice));
  }
  const std::string first_line = version.output.substr(0, version.output.find('\n'));
  utsname host{};
  uname(&host);
  std::string identity = join(first_line.substr(first_line.find(' ') + 1), " ", host.machine);
  for (const std::string& word : compiler) identity += word[0] == '-' ? " " + word : "";
  return identity;
}

// Without these, each fused multiply-add and fp16 conversion is a call. The results are the same.
const char* host_flags() {
#ifdef __x86_64__
  // Every CPU with AVX2 has F16C, which not every compiler can ask about.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return "-mavx2 -mfma -mf16c";
#endif
  return "";
}

std::vector<std::string> flags_for(const KernelId& kernel, const std::string& target) {
  const std::string generation = target.substr(3, target.size() - 5);  // the last two digits are the model
  std::vector<std::string> flags = words_of(
      join("-std=c++17 -O1 -ffp-contract=off -fno-strict-aliasing -fno-math-errno -fno-exceptions -fno-rtti ",
           "-fPIC -fvisibility=hidden -shared -nostdlib -pipe -Wno-psabi -Werror=return-type ", host_flags(),
           " -D__HIP_DEVICE_COMPILE__ -D__AMDGCN__ -D__", target, "__ -D__GFX", generation, "__"));
  // A scalar kernel does its own arithmetic, so unrolling repays the longer compilation.
  if (kernel.path == KernelPath::scalar) flags.emplace_back("-fpeel-loops");
  flags.push_back(join("-DHIPATTN_EMULATED_BODY=", kernel.body, "<DType::", name_of(kernel.dtype),
                       ", static_cast<KernelPath>(", static_cast<int>(kernel.path), "), ", kernel.size, ", ",
                       kernel.variant, ">"));
  return flags;
}

std::vector<std::string> path_flags(const KernelId& kernel, const std::vector<std::string>& roots) {
  std::vector<std::string> folders, flags;
  for (const std::string& root : roots) {
    for (const char* part : {"/emulator/device", "/include", ""}) {
      const std::string& folder = folders.emplace_back(root + part);
      // Error messages name files from their root, so that a cached kernel suits any copy of the sources.
      flags.insert(flags.end(), {"-I", folder, "-fmacro-prefix-map=" + folder + "/="});
    }
  }
  for (const char* header : {kernel.header, "emulator/device/export.h"}) {
    const auto folder = std::find_if(folders.begin(), folders.end(), [&](const std::string& each) {
      return access(join(each, "/", header).c_str(), F_OK) == 0;
    });
    if (folder == folders.end()) {
      std::string message = join("the header ", header, " is in none of the emulator's source folders:");
      for (const std::string& each : folders) message += "\n  " + each;
      throw DeviceError(roots.empty() ? message + " source_roots is empty" : message);
    }
    flags.insert(flags.end(), {"-include", join(*folder, "/", header)});
  }
  return flags;
}

[[noreturn]] void throw_messages(const std::string& compiler, const ProcessResult& result) {
  constexpr size_t kMaxMessageBytes = 6000;
  throw DeviceError(join(compiler, " could not compile it:\n", result.output.substr(0, kMaxMessageBytes),
                         result.output.size() > kMaxMessageBytes ? "\n[more is left out]" : ""));
}

}  // namespace

std::vector<std::string> words_of(const std::string& text) {
  std::istringstream stream(text);
  std::vector<std::string> words;
  for (std::string word; stream >> word;) words.push_back(word);
  return words;
}

std::string digest_of(const std::string& text) {
  return join(std::hex, std::setfill('0'), std::setw(kDigestLength), std::hash<std::string>{}(text));
}

Compilation::Compilation(const KernelId& kernel, const std::string& target, const EmulatorOptions& options)
    : compiler_(command_of(options.compiler)),
      paths_(path_flags(kernel, options.source_roots)),
      flags_(flags_for(kernel, target)) {
  flags_.insert(flags_.end(), options.extra_flags.begin(), options.extra_flags.end());
}

std::string Compilation::key() const {
  std::string text = identity_of(compiler_);
  for (const std::string& flag : flags_) text += '\0' + flag;
  const ProcessResult result = run_process(command({"-E", "-w"}));
  // The second run gives the messages without the source.
  if (!result.succeeded) throw_messages(compiler_[0], run_process(command({"-E", "-o", "/dev/null"})));
  std::istringstream source(result.output);
  // A line marker keeps its number, which error messages cite, and loses its path.
  for (std::string line; std::getline(source, line);)
    text += '\n' + (line.rfind("# ", 0) == 0 ? line.substr(0, line.find('"')) : line);
  return digest_of(text);
}

std::vector<std::string> Compilation::command(const std::vector<std::string>& last_arguments) const {
  std::vector<std::string> words;
  for (const auto& part : {compiler_, paths_, flags_, {"-x", "c++", "/dev/null"}, last_arguments})
    words.insert(words.end(), part.begin(), part.end());
  return words;
}

void Compilation::run(const std::string& output_path) const {
  const ProcessResult result = run_process(command({"-o", output_path, "-lm", "-lc", "-lgcc"}));
  if (!result.succeeded) throw_messages(compiler_[0], result);
}

}  // namespace hipattn::emulator
