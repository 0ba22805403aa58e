// AMD's loads through a raw buffer descriptor.
#pragma once

#include "emulator/device/lane.h"

namespace hipattn::emulator {

struct RawBuffer {
  const char* base;
  uint64_t bytes;
};

// Targets differ in whether the range check counts `uniform_offset`, and in loads that straddle the end.
template <class Words>
Words load_from(RawBuffer buffer, unsigned offset, unsigned uniform_offset, Site site) {
  if (offset >= buffer.bytes) return Words{};
  const uint64_t start = uint64_t{offset} + uniform_offset;
  if (start + sizeof(Words) > buffer.bytes) runtime->fail(site, "a buffer load is only partly out of range");
  if ((reinterpret_cast<uintptr_t>(buffer.base) + start) % 4 != 0)
    runtime->fail(site, "a buffer load is unaligned");
  Words words;
  __builtin_memcpy(&words, buffer.base + start, sizeof(words));
  return words;
}

namespace builtins {

inline RawBuffer __builtin_amdgcn_make_buffer_rsrc(void* base, short stride, unsigned bytes, int /*flags*/,
                                                   HIPATTN_CALL_SITE) {
  if (stride != 0) runtime->fail(site, "buffers with a stride are not emulated");
  return {static_cast<const char*>(base), bytes};
}

#define HIPATTN_DEFINE_BUFFER_LOAD(bits, Words)                                                              \
  inline Words __builtin_amdgcn_raw_buffer_load_b##bits(                                                     \
      RawBuffer buffer, unsigned offset, unsigned uniform_offset, int /*cache_policy*/, HIPATTN_CALL_SITE) { \
    return load_from<Words>(buffer, offset, uniform_offset, site);                                           \
  }

HIPATTN_DEFINE_BUFFER_LOAD(32, unsigned)
HIPATTN_DEFINE_BUFFER_LOAD(64, Uint2)
HIPATTN_DEFINE_BUFFER_LOAD(128, Uint4)

#undef HIPATTN_DEFINE_BUFFER_LOAD

}  // namespace builtins
}  // namespace hipattn::emulator
