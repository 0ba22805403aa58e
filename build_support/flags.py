"""Compiler flags and system libraries, for Linux and for Windows."""

from typing import NamedTuple

# torch turns these off for its own headers' sake. Kernel files include none, and compile as under CMake.
_HALF_GUARDS = ("HALF_OPERATORS", "HALF_CONVERSIONS", "HALF2_OPERATORS", "BFLOAT16_CONVERSIONS")
_HIPCC = ("-O3", "-std=c++17", *(f"-U__HIP_NO_{name}__" for name in _HALF_GUARDS))
# In C++17, nvcc gives 0 to a field that a designated initialiser skips, whatever its default.
_NVCC = ("-O3", "-std=c++20", "--expt-relaxed-constexpr", *(f"-U__CUDA_NO_{name}__" for name in _HALF_GUARDS))


class Flags(NamedTuple):
    host: tuple[str, ...]
    hipcc: tuple[str, ...]
    nvcc: tuple[str, ...]
    libraries: tuple[str, ...]


def flags_for(platform: str) -> Flags:
    """`platform` is a value of sys.platform."""
    if platform == "win32":
        return Flags(
            ("/O2", "/std:c++20", "/permissive-", "/utf-8", "/DNOMINMAX"), (*_HIPCC, "-DNOMINMAX"), _NVCC, ()
        )
    return Flags(
        # Python's own flags, which come first, hold -g.
        host=("-O2", "-g0", "-fvisibility=hidden", "-fvisibility-inlines-hidden"),
        hipcc=(*_HIPCC, "-fPIC", "-fvisibility=hidden"),
        nvcc=(*_NVCC, "-Xcompiler=-fvisibility=hidden"),
        libraries=("dl", "pthread"),
    )
