#include "emulator/kernel_cache.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <sstream>

#include "emulator/compiler.h"
#include "emulator/workgroup_runner.h"
#include "hipattn/error.h"

namespace hipattn::emulator {
namespace {

constexpr const char* kCacheAdvice =
    "\nSet HIPATTN_CACHE_DIR to a folder that you can write to and run code from.";

[[noreturn]] void throw_write_error(const std::string& path) {
  const std::string reason = std::strerror(errno);
  throw DeviceError("can't write " + path + ": " + reason + kCacheAdvice);
}

// Empty if it can't be read.
std::string contents_of(const std::string& path) {
  std::ostringstream bytes;
  bytes << std::ifstream(path, std::ios::binary).rdbuf();
  return bytes.str();
}

void make_folders(const std::string& path) {
  for (size_t end = 0; end != std::string::npos;) {
    end = path.find('/', end + 1);
    if (mkdir(path.substr(0, end).c_str(), 0700) != 0 && errno != EEXIST && end == std::string::npos) {
      throw_write_error(path);
    }
  }
}

// Spares a second process or thread the same compilation. The cache is right without it, so a file system
// that has no locks is no error.
class EntryLock {
 public:
  explicit EntryLock(const std::string& entry)
      : path_(entry + ".lock"), descriptor_(open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600)) {
    while (descriptor_ >= 0 && flock(descriptor_, LOCK_EX) != 0 && errno == EINTR) {
    }
  }
  EntryLock(const EntryLock&) = delete;
  EntryLock& operator=(const EntryLock&) = delete;
  ~EntryLock() {
    if (descriptor_ < 0) return;
    unlink(path_.c_str());
    flock(descriptor_, LOCK_UN);  // a forked child may hold the descriptor open
    close(descriptor_);
  }

 private:
  std::string path_;
  int descriptor_;
};

// dlopen can crash on a truncated library, so it sees only entries that pass this.
bool is_intact(const std::string& entry, const std::string& key) {
  const std::string bytes = contents_of(entry);
  if (bytes.size() <= kDigestLength) return false;
  const size_t library_bytes = bytes.size() - kDigestLength;
  return bytes.substr(library_bytes) == digest_of(key + bytes.substr(0, library_bytes));
}

LoadedKernel open_entry(const std::string& entry) {
  void* handle = dlopen(entry.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) throw DeviceError(std::string("can't load ") + dlerror());
  const std::shared_ptr<void> library(handle, dlclose);
  const auto* kernel = static_cast<const KernelExport*>(dlsym(handle, "hipattn_emulated_kernel"));
  if (kernel == nullptr || kernel->abi_version != kAbiVersion) {
    throw DeviceError("the emulator's headers are of another version than its library: build hipattn again");
  }
  // Another thread may be running the same library already.
  const Runtime* unset = nullptr;
  __atomic_compare_exchange_n(kernel->runtime, &unset, &kRuntime, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
  return {library, kernel};
}

// Returns false, and stores nothing, if the sources were edited meanwhile.
bool compile_entry(const Compilation& compilation, const std::string& entry, const std::string& key) {
  std::string temporary = entry + ".XXXXXX";
  const int descriptor = mkostemp(temporary.data(), O_CLOEXEC);
  if (descriptor < 0) throw_write_error(entry);
  close(descriptor);
  const std::unique_ptr<const char, int (*)(const char*)> remove_at_end(temporary.c_str(), unlink);
  compilation.run(temporary);
  if (compilation.key() != key) return false;
  const std::string library = contents_of(temporary);
  if (library.empty()) throw DeviceError("the compiler wrote no output");
  if (!(std::ofstream(temporary, std::ios::app) << digest_of(key + library) << std::flush))
    throw_write_error(temporary);
  if (std::rename(temporary.c_str(), entry.c_str()) != 0) throw_write_error(entry);
  return true;
}

}  // namespace

LoadedKernel load_kernel(const KernelId& kernel, const std::string& target, const EmulatorOptions& options) {
  constexpr int kAttempts = 3;
  const Compilation compilation(kernel, target, options);
  const std::string folder = options.cache_dir + "/emulator";
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    const std::string key = compilation.key();
    const std::string entry = folder + "/" + kernel.body + "-" + target + "-" + key + ".so";
    if (is_intact(entry, key)) return open_entry(entry);
    make_folders(folder);
    const EntryLock lock(entry);
    if (is_intact(entry, key)) return open_entry(entry);
    if (options.progress) {
      std::fprintf(stderr, "hipattn: compiling %s for the %s emulator\n", name_of(kernel).c_str(),
                   target.c_str());
    }
    if (compile_entry(compilation, entry, key)) return open_entry(entry);
  }
  throw DeviceError("its sources keep changing while it compiles");
}

}  // namespace hipattn::emulator
