#include <sys/wait.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <iterator>

#include "emulator/grid.h"
#include "emulator/kernel_cache.h"
#include "emulator/options.h"
#include "emulator/probe.h"

namespace hipattn::test {
namespace {

namespace fs = std::filesystem;

constexpr const char* kAnswerKernel = R"(
  #include "hip/arch/target.h"
  #  include "parts/outer.h"
  namespace hipattn::kernels {
  template <DType, KernelPath, int Size, int>
  struct Answer {
    using Args = int*;
    static constexpr int kThreads = 64, kWorkgroupsPerCu = 1;
    static void run(int* answer, unsigned, char*) { *answer = kValue + Size; }
  };
  }
)";

std::string contents_of(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

// A kernel's sources, an empty cache, and a compiler that counts its runs, in a folder whose name a shell
// would mangle.
class Sandbox {
 public:
  Sandbox() {
    std::string path = fs::temp_directory_path() / "hipattn $test 'cache' XXXXXX";
    REQUIRE(mkdtemp(path.data()) != nullptr);
    folder = path;
    write("root/answer.h", kAnswerKernel);
    write("root/parts/outer.h", "#include \"inner.h\"\n");
    write("root/parts/inner.h", "constexpr int kValue = 42;\n");
    options.source_roots.push_back(folder / "root");
    options.cache_dir = folder / "new" / "cache";
    options.progress = false;
    use_compiler("1.0");
  }
  Sandbox(const Sandbox&) = delete;
  Sandbox& operator=(const Sandbox&) = delete;
  ~Sandbox() {
    std::error_code ignored;
    fs::remove_all(folder, ignored);
  }

  // Replaces the file, for a library that is still mapped must not change in place.
  void write(const fs::path& name, const std::string& text) const {
    fs::create_directories((folder / name).parent_path());
    fs::remove(folder / name);
    std::ofstream(folder / name, std::ios::binary) << text;
  }

  // The compiler sources the file `hook`, if there is one, before it compiles.
  void use_compiler(const std::string& version) {
    options.compiler = folder / ("compiler " + version);
    write(options.compiler,
          "#!/bin/sh\nhere=${0%/*}\n[ \"$1\" = --version ] && exec echo c++ " + version + R"(
      case " $* " in *" -E "*) exec ${CXX:-g++} "$@";; esac
      echo >> "$here/runs"
      [ -f "$here/hook" ] && . "$here/hook"
      exec ${CXX:-g++} "$@"
    )");
    fs::permissions(options.compiler, fs::perms::owner_all);
  }

  // Loads the kernel as a new process would.
  int answer(const std::string& target = "gfx942") const {
    const emulator::LoadedKernel loaded = emulator::load_kernel(kernel, target, options);
    int value = 0;
    int* const args = &value;
    emulator::run_grid({loaded.get(), &args, 1, 64, 0, 0}, 1);
    return value;
  }

  size_t compilations() const { return contents_of(folder / "runs").size(); }

  std::vector<fs::path> cached_files() const {
    return {fs::directory_iterator(fs::path(options.cache_dir) / "emulator"), {}};
  }

  fs::path folder;
  EmulatorOptions options = emulator::with_defaults(emulator_options());
  KernelId kernel = {"answer.h", "Answer"};
};

TEST_CASE_FIXTURE(Sandbox, "a kernel is compiled once, wherever its sources lie") {
  CHECK(answer() == 42);
  CHECK(answer() == 42);
  fs::rename(folder / "root", folder / "moved");
  options.source_roots.back() = folder / "moved";
  write("moved/parts/unrelated.h", "");
  CHECK(answer() == 42);
  CHECK(compilations() == 1);
  CHECK(cached_files().size() == 1);
}

TEST_CASE_FIXTURE(Sandbox, "whatever decides the code is part of the key") {
  CHECK(answer() == 42);
  write("root/parts/inner.h", "constexpr int kValue = 43;\n");
  CHECK(answer() == 43);
  kernel.size = 100;
  CHECK(answer() == 143);
  CHECK(answer("gfx90a") == 143);
  CHECK(compilations() == 4);
  options.extra_flags.emplace_back("-DUNUSED");
  CHECK(answer() == 143);
  use_compiler("2.0");
  CHECK(answer() == 143);
  CHECK(compilations() == 6);
}

TEST_CASE_FIXTURE(Sandbox, "the key follows an include that a macro names") {
  write("root/parts/outer.h", "#define PART \"inner.h\"\n#include PART\n");
  CHECK(answer() == 42);
  write("root/parts/inner.h", "constexpr int kValue = 43;\n");
  CHECK(answer() == 43);
}

TEST_CASE_FIXTURE(Sandbox, "a damaged entry is compiled again") {
  CHECK(answer() == 42);
  const fs::path entry = cached_files().at(0);
  const std::string intact = contents_of(entry);
  std::string flipped = intact;
  flipped.at(intact.size() / 2) ^= 1;
  for (const std::string& damaged : {std::string(), intact.substr(0, intact.size() / 2), flipped}) {
    const size_t before = compilations();
    write(entry, damaged);
    CHECK(answer() == 42);
    CHECK(compilations() == before + 1);
  }
}

TEST_CASE_FIXTURE(Sandbox, "an edit during compilation is not stored under the old key") {
  write("hook", R"(echo 'constexpr int kValue = 7;' > "$here/root/parts/inner.h")");
  CHECK(answer() == 7);
  write("hook", "");
  write("root/parts/inner.h", "constexpr int kValue = 42;\n");
  CHECK(answer() == 42);
}

// Returns the id of a process that exits with the kernel's answer.
pid_t answer_in_a_child(const Sandbox& sandbox) {
  const pid_t child = fork();
  REQUIRE(child >= 0);
  if (child > 0) return child;
  try {
    _exit(sandbox.answer());
  } catch (...) {
    _exit(1);
  }
}

int wait_for(pid_t child) {
  int status = 0;
  REQUIRE(waitpid(child, &status, 0) == child);
  return status;
}

TEST_CASE_FIXTURE(Sandbox, "processes that need the same kernel at once compile it once") {
  const pid_t children[] = {answer_in_a_child(*this), answer_in_a_child(*this)};
  CHECK(answer() == 42);
  for (const pid_t child : children) {
    const int status = wait_for(child);
    CHECK(WEXITSTATUS(status) == 42);
  }
  CHECK(compilations() == 1);
  CHECK(cached_files().size() == 1);
}

TEST_CASE_FIXTURE(Sandbox, "a process killed while it compiles leaves the cache usable") {
  write("hook", R"(while [ "$1" != -o ]; do shift; done; echo half > "$2"; kill -KILL $PPID; exit 1)");
  const int status = wait_for(answer_in_a_child(*this));
  CHECK(WIFSIGNALED(status));
  write("hook", "");
  CHECK(answer() == 42);
}

TEST_CASE_FIXTURE(Sandbox, "a failed compilation shows the compiler's messages, and stores nothing") {
  write("root/parts/inner.h", "static_assert(false, \"left unfinished\");\n");
  CHECK_DEVICE_ERROR(answer(), "left unfinished");
  write("root/parts/inner.h", "__shared__ int kValue;\n");
  CHECK_DEVICE_ERROR(answer(), "dynamic LDS only");
  write("root/parts/inner.h", "constexpr int kValue = 42;\n");
  write("hook", "exit 0");
  CHECK_DEVICE_ERROR(answer(), "the compiler wrote no output");
  CHECK(cached_files().empty());
}

TEST_CASE_FIXTURE(Sandbox, "a kernel that can't be built says what is missing") {
  const char* message = "";
  SUBCASE("the compiler") {
    options.compiler = folder / "absent";
    message = "\nThe emulator needs g++ 12";
  }
  SUBCASE("the header") {
    kernel.header = "absent.h";
    message = "the header absent.h is in none of the emulator's source folders";
  }
  SUBCASE("a cache folder") {
    options.cache_dir = folder / "root" / "answer.h";
    message = "Set HIPATTN_CACHE_DIR";
  }
  SUBCASE("a header that it includes") {
    write("root/parts/outer.h", "#include \"mistyped.h\"\n");
    message = "mistyped.h";
  }
  EmulatorQueue queue("gfx942", options);
  CHECK_DEVICE_ERROR(queue.launch({kernel, 1, 64, 0}, nullptr), message);
}

TEST_CASE_FIXTURE(Sandbox, "queues share the kernels that the process has loaded") {
  int value = 0;
  int* const args = &value;
  EmulatorQueue("gfx942", options).launch({kernel, 1, 64, 0}, &args);
  fs::remove_all(options.cache_dir);
  value = 0;
  EmulatorQueue("gfx942", options).launch({kernel, 1, 64, 0}, &args);
  CHECK(value == 42);
  CHECK(compilations() == 1);
}

}  // namespace
}  // namespace hipattn::test
