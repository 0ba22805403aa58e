// gfx950's 16-byte loads straight to LDS, the wait for them, and its transposing LDS read.
#pragma once

#include "emulator/device/buffer_builtins.h"

namespace hipattn::emulator::builtins {

#ifdef __gfx950__

// `lds` is the same in the whole wavefront, whose lanes write one after another from there.
inline void __builtin_amdgcn_raw_ptr_buffer_load_lds(RawBuffer buffer, void* lds, int bytes, unsigned offset,
                                                     unsigned uniform_offset, int immediate,
                                                     int /*cache_policy*/, HIPATTN_CALL_SITE) {
  if (bytes != sizeof(Uint4)) runtime->fail(site, "only 16-byte loads to LDS are emulated");
  const auto place = static_cast<uint32_t>(static_cast<char*>(lds) - static_cast<char*>(position()->lds));
  if (runtime->exchange(site, place, 0) != place)
    runtime->fail(site, "lanes differ in where a load to LDS starts");
  const Uint4 words = load_from<Uint4>(buffer, offset + immediate, uniform_offset, site);
  runtime->load_to_lds(site, static_cast<char*>(lds) + immediate + lane() * bytes, &words);
}

// Only vmcnt counts, and in it only loads to LDS: every other access completes at once.
inline void __builtin_amdgcn_s_waitcnt(int counts, HIPATTN_CALL_SITE) {
  runtime->await_loads(site, (counts & 0xf) | (counts >> 10 & 0x30));
}

inline Short4 __builtin_amdgcn_ds_read_tr16_b64_v4i16(Short4* lds, HIPATTN_CALL_SITE) {
  if (reinterpret_cast<uintptr_t>(lds) % sizeof(*lds) != 0)
    runtime->fail(site, "a transposing read is misaligned");
  return __builtin_bit_cast(Short4, runtime->transpose(site, __builtin_bit_cast(uint64_t, *lds)));
}

#endif

}  // namespace hipattn::emulator::builtins
