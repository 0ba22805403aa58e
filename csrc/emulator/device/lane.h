// A kernel's link to the runtime, and the vector types of the builtins.
#pragma once

#include "emulator/device/abi.h"

#if defined(__GNUC__) && !defined(__clang__) && __GNUC__ < 12
#error "The emulator needs g++ 12 or newer, for _Float16: install it, or name it in CXX."
#endif

// g++ 12 has no __bf16. This stand-in only holds the bits, on every compiler alike.
#define __bf16 unsigned short

namespace hipattn::emulator {

inline const Runtime* runtime = nullptr;

// `const` lets the compiler ask once: no lane ever sees another answer.
__attribute__((const, noinline)) inline const Position* position() { return runtime->position(); }

#ifdef __GFX9__
inline constexpr unsigned kLanes = 64;
#else
inline constexpr unsigned kLanes = 32;
#endif

inline unsigned lane() { return position()->thread % kLanes; }

using Float2 = float __attribute__((vector_size(8)));
using Float4 = float __attribute__((vector_size(16)));
using Float8 = float __attribute__((vector_size(32)));
using Float16 = float __attribute__((vector_size(64)));
using Half2 = _Float16 __attribute__((vector_size(4)));
using Half4 = _Float16 __attribute__((vector_size(8)));
using Half8 = _Float16 __attribute__((vector_size(16)));
using Half16 = _Float16 __attribute__((vector_size(32)));
using Short4 = short __attribute__((vector_size(8)));
using Short8 = short __attribute__((vector_size(16)));
using Short16 = short __attribute__((vector_size(32)));
using Bfloat8 = __bf16 __attribute__((vector_size(16)));
using Int2 = int __attribute__((vector_size(8)));
using Uint4 = unsigned __attribute__((vector_size(16)));
using Uint2 = unsigned __attribute__((vector_size(8)));

}  // namespace hipattn::emulator

// The last parameter of a builtin that meets other lanes.
#define HIPATTN_CALL_SITE ::hipattn::emulator::Site site = ::hipattn::emulator::Site::here()
