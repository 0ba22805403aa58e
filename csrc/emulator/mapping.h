// Address space that faults on any access until a part of it is opened.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string>

#include "hipattn/error.h"

namespace hipattn::emulator {

inline size_t round_up(size_t count, size_t multiple) { return (count + multiple - 1) / multiple * multiple; }

inline size_t whole_pages(size_t bytes) { return round_up(bytes, sysconf(_SC_PAGESIZE)); }

class Mapping {
 public:
  explicit Mapping(size_t bytes)
      : bytes_(bytes),
        start_(static_cast<char*>(
            mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0))) {
    check(start_ != MAP_FAILED);
  }
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping() { munmap(start_, bytes_); }

  char* open(size_t offset, size_t bytes) {
    check(mprotect(start_ + offset, bytes, PROT_READ | PROT_WRITE) == 0);
    return start_ + offset;
  }

  void close() { check(mprotect(start_, bytes_, PROT_NONE) == 0); }

  bool contains(const void* address) const {
    return reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(start_) < bytes_;
  }

 private:
  static void check(bool succeeded) {
    if (!succeeded) throw DeviceError(std::string("the emulator can't map memory: ") + std::strerror(errno));
  }

  size_t bytes_;
  char* start_;
};

}  // namespace hipattn::emulator
