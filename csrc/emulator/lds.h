// A workgroup's LDS, between ranges that fault.
#pragma once

#include <algorithm>
#include <optional>

#include "emulator/mapping.h"

namespace hipattn::emulator {

// Only one end of the LDS can touch a page boundary, so workgroups take turns. Beyond the other end lies a
// margin of NaN, which shows a read in the results and is searched for writes.
class Lds {
 public:
  // Makes `bytes` of NaN, in every floating-point type.
  char* reset(size_t bytes, bool guard_the_end) {
    if (const size_t needed = whole_pages(bytes); needed != open_bytes_) {
      mapping_.close();
      mapping_.open(kGuardBytes, needed);
      open_bytes_ = needed;
    }
    std::memset(pages_, kFill, open_bytes_);
    bytes_ = bytes;
    start_ = pages_ + (guard_the_end ? open_bytes_ - round_up(bytes, kAlignment) : 0);
    return start_;
  }

  // An address in the margins that was written, or null.
  const char* stray_write() const {
    const char* before = first_written(pages_, start_);
    return before != nullptr ? before : first_written(start_ + bytes_, pages_ + open_bytes_);
  }

  // How far `address` is from the start, if it is near enough to have been meant for the LDS.
  std::optional<ptrdiff_t> offset_of(const void* address) const {
    if (!mapping_.contains(address)) return std::nullopt;
    return static_cast<const char*>(address) - start_;
  }

 private:
  static constexpr size_t kGuardBytes = 16 << 20;
  static constexpr size_t kAlignment = 16;
  static constexpr char kFill = '\xff';

  static const char* first_written(const char* begin, const char* end) {
    const char* found = std::find_if(begin, end, [](char byte) { return byte != kFill; });
    return found == end ? nullptr : found;
  }

  Mapping mapping_{3 * kGuardBytes};
  char* pages_ = mapping_.open(kGuardBytes, 0);
  size_t open_bytes_ = 0;
  char* start_ = pages_;
  size_t bytes_ = 0;
};

}  // namespace hipattn::emulator
