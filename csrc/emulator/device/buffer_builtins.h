// AMD's loads through a raw buffer descriptor.
#pragma once

#include "emulator/device/lane.h"

namespace hipattn::emulator {

struct RawBuffer {
  const char* base;
  uint64_t bytes;
};

}  // namespace hipattn::emulator

inline hipattn::emulator::RawBuffer __builtin_amdgcn_make_buffer_rsrc(void* base, short stride,
                                                                      unsigned bytes, int /*flags*/,
                                                                      HIPATTN_CALL_SITE) {
  if (stride != 0) hipattn::emulator::runtime->fail(site, "buffers with a stride are not emulated");
  return {static_cast<const char*>(base), bytes};
}

// Targets differ in whether the range check counts `uniform_offset`, and in loads that straddle the end.
inline hipattn::emulator::Uint4 __builtin_amdgcn_raw_buffer_load_b128(hipattn::emulator::RawBuffer buffer,
                                                                      unsigned offset,
                                                                      unsigned uniform_offset,
                                                                      int /*cache_policy*/,
                                                                      HIPATTN_CALL_SITE) {
  using namespace hipattn::emulator;
  if (offset >= buffer.bytes) return Uint4{};
  const uint64_t start = uint64_t{offset} + uniform_offset;
  if (start + sizeof(Uint4) > buffer.bytes) runtime->fail(site, "a buffer load is only partly out of range");
  return *reinterpret_cast<const Uint4*>(buffer.base + start);
}
