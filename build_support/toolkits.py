"""Finds ROCm or the CUDA toolkit."""

import importlib.util
import re
import shutil
import sys
import warnings
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass
from pathlib import Path

from build_support import BuildError

SYSTEM_ROCM = Path("/opt/rocm")
SYSTEM_CUDA = Path("/usr/local/cuda")

# AMD's pip SDK. The first is whole once `rocm-sdk init` has unpacked it; the second comes with torch.
_PIP_SDK_PACKAGES = ("_rocm_sdk_devel", "_rocm_sdk_core")
# AMD is replacing hipcc with the compiler that it wraps.
_HIP_COMPILERS = ("bin/hipcc", "bin/amdclang++", "lib/llvm/bin/amdclang++", "llvm/bin/amdclang++")
# hipcc.exe drops the quotes around an option, and so splits a path that has a space.
_WINDOWS_HIP_COMPILERS = ("lib/llvm/bin/clang++", "bin/clang++")
# Variables with which hipcc and clang take a part from elsewhere, and where an SDK has its own.
_OVERRIDES = {
    ("HIP_CLANG_PATH",): ("lib/llvm/bin/clang++", "llvm/bin/clang++", "bin/clang++"),
    ("HIP_DEVICE_LIB_PATH", "DEVICE_LIB_PATH"): ("amdgcn/bitcode/ocml.bc", "lib/llvm/amdgcn/bitcode/ocml.bc"),
}


@dataclass(frozen=True)
class Toolkit:
    root: Path
    compiler: Path
    flags: tuple[str, ...] = ()

    def library(self, name: str) -> str:
        """What to pass to -l. Wheels hold no links, so a pip SDK may have only libNAME.so.N."""
        found = sorted(path.name for path in self.root.glob(f"lib*/lib{name}.so*"))
        return name if not found or found[0] == f"lib{name}.so" else f":{found[0]}"


def find_rocm(environ: Mapping[str, str], torch_hip: str) -> Toolkit:
    """`torch_hip` is torch.version.hip. Of the SDKs found, the one of that release comes first."""
    named = _named_root(environ, "ROCM_HOME", "ROCM_PATH")
    unnamed = [
        *_pip_sdk_roots(),
        *_root_on_path("hipcc", environ),
        *_root_on_path("amdclang++", environ),
        *_named_root(environ, "HIP_PATH"),  # The Windows HIP SDK sets it.
        SYSTEM_ROCM,
    ]
    # A shell's profile often sets ROCM_PATH for a system ROCm, whichever one torch came with.
    is_final = environ.get("ROCM_HOME") or (named and not _hip_compiler(named[0]))
    roots = named if is_final else [*named, *unnamed]
    compilers = {root: compiler for root in roots if (compiler := _hip_compiler(root))}
    if not compilers:
        raise BuildError(
            "torch is a ROCm build, but there is no HIP compiler: include/hip and hipcc or AMD's clang++ "
            f"are not in {_listed(roots)}. Install ROCm or AMD's pip SDK (rocm[devel], then "
            "`rocm-sdk init`), or set ROCM_HOME to where it is."
        )
    root = _of_release(list(compilers), torch_hip)
    flags = [] if compilers[root].stem == "hipcc" else [f"--rocm-path={root}", f"--hip-path={root}"]
    # The pip SDK keeps the device libraries where clang does not look.
    bitcode = root / "lib/llvm/amdgcn/bitcode"
    if bitcode.is_dir() and not (root / "amdgcn/bitcode").is_dir():
        flags.append(f"--rocm-device-lib-path={bitcode}")
    return Toolkit(root, compilers[root], tuple(flags))


def keep_to_rocm(root: Path, environ: MutableMapping[str, str]) -> None:
    """Stops torch and the compiler from following a variable into another SDK."""
    environ.update(dict.fromkeys(("ROCM_HOME", "ROCM_PATH", "HIP_PATH"), str(root)))
    for variables, own_parts in _OVERRIDES.items():
        # A distribution's ROCm may have no such part of its own, and need the variable.
        if any(_file(root, part).is_file() for part in own_parts):
            for variable in variables:
                environ.pop(variable, None)


def hip_release(root: Path) -> tuple[int, ...]:
    """Its major and minor version, or nothing if its headers don't say."""
    header = root / "include/hip/hip_version.h"
    text = header.read_text(encoding="utf-8") if header.is_file() else ""
    return tuple(map(int, re.findall(r"#define HIP_VERSION_M(?:AJOR|INOR)\s+(\d+)", text)))


def _hip_compiler(root: Path) -> Path | None:
    if not (root / "include/hip/hip_runtime.h").is_file():
        return None
    names = _WINDOWS_HIP_COMPILERS if sys.platform == "win32" else _HIP_COMPILERS
    return next((path for name in names if (path := _file(root, name)).is_file()), None)


def _of_release(roots: list[Path], torch_hip: str) -> Path:
    wanted = tuple(map(int, torch_hip.split(".")[:2]))
    releases = {root: hip_release(root) for root in roots}
    # Another major version is another runtime library, to which torch's streams and memory mean nothing.
    usable = [root for root in roots if releases[root][:1] in ((), wanted[:1])]
    names = {root: f"{root} has HIP {'.'.join(map(str, releases[root]))}" for root in roots}
    advice = f"Install the ROCm or pip SDK that has HIP {wanted[0]}.{wanted[1]}, or set ROCM_HOME to it."
    if not usable:
        raise BuildError(
            f"torch was built with HIP {torch_hip}, but {' and '.join(names.values())}. {advice}"
        )
    best = min(usable, key=lambda root: releases[root] != wanted)
    if releases[best] not in ((), wanted):
        warnings.warn(
            f"torch was built with HIP {torch_hip}, but {names[best]}. After the build, run: "
            "python -m hipattn check",
            stacklevel=1,
        )
    return best


def find_cuda(environ: Mapping[str, str], torch_cuda: str | None = None) -> Toolkit:
    if torch_cuda and int(torch_cuda.split(".")[0]) < 12:
        raise BuildError(f"torch was built with CUDA {torch_cuda}, but hipattn needs CUDA 12 or newer.")
    named = _named_root(environ, "CUDA_HOME", "CUDA_PATH")
    roots = named or [*_root_on_path("nvcc", environ), SYSTEM_CUDA]
    # The nvcc on PATH may be a wrapper that lies outside its toolkit, so a root with the headers comes first.
    root = _first_complete(roots, "bin/nvcc", "include/cuda_runtime.h") or _first_complete(roots, "bin/nvcc")
    if root is None:
        raise BuildError(
            f"torch is a CUDA build, but bin/nvcc is not in {_listed(roots)}. Install the CUDA toolkit, or "
            "set CUDA_HOME to where it is. To build only the CPU ops and the emulator, unset "
            'TORCH_CUDA_ARCH_LIST and set CUDA_VISIBLE_DEVICES="".'
        )
    return Toolkit(root, _file(root, "bin/nvcc"))


def _named_root(environ: Mapping[str, str], *variables: str) -> list[Path]:
    return [Path(environ[name]).absolute() for name in variables if environ.get(name)][:1]


def _pip_sdk_roots() -> list[Path]:
    specs = (importlib.util.find_spec(package) for package in _PIP_SDK_PACKAGES)
    return [Path(folder) for spec in specs if spec for folder in spec.submodule_search_locations or ()]


def _root_on_path(program: str, environ: Mapping[str, str]) -> list[Path]:
    found = shutil.which(program, path=environ.get("PATH", ""))
    return [Path(found).resolve().parent.parent] if found else []


def _file(root: Path, name: str) -> Path:
    """A program has a suffix on Windows."""
    program = root / f"{name}.exe"
    return program if program.is_file() else root / name


def _first_complete(roots: list[Path], *files: str) -> Path | None:
    return next((root for root in roots if all(_file(root, file).is_file() for file in files)), None)


def _listed(roots: list[Path]) -> str:
    return " or ".join(map(str, roots))
