"""Finds ROCm or the CUDA toolkit."""

import importlib.util
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from build_support import BuildError

SYSTEM_ROCM = Path("/opt/rocm")
SYSTEM_CUDA = Path("/usr/local/cuda")

# AMD's pip SDK. The first is whole once `rocm-sdk init` has unpacked it; the second comes with torch.
_PIP_SDK_PACKAGES = ("_rocm_sdk_devel", "_rocm_sdk_core")


@dataclass(frozen=True)
class Toolkit:
    root: Path
    compiler: Path
    flags: tuple[str, ...] = ()

    def library(self, name: str) -> str:
        """What to pass to -l. Wheels hold no links, so a pip SDK may have only libNAME.so.N."""
        found = sorted(path.name for path in self.root.glob(f"lib*/lib{name}.so*"))
        return name if not found or found[0] == f"lib{name}.so" else f":{found[0]}"


def find_rocm(environ: Mapping[str, str]) -> Toolkit:
    roots = _named_root(environ, "ROCM_HOME", "ROCM_PATH") or [
        *_pip_sdk_roots(),
        *_root_on_path("hipcc", environ),
        *_named_root(environ, "HIP_PATH"),  # The Windows HIP SDK sets it.
        SYSTEM_ROCM,
    ]
    root = _first_complete(roots, "bin/hipcc", "include/hip/hip_runtime.h")
    if root is None:
        raise BuildError(
            f"torch is a ROCm build, but there is no HIP compiler: bin/hipcc and include/hip are not in "
            f"{_listed(roots)}. Install ROCm or AMD's pip SDK (rocm[devel], then `rocm-sdk init`), "
            "or set ROCM_HOME to where it is."
        )
    # The pip SDK keeps the device libraries where clang does not look.
    bitcode = root / "lib/llvm/amdgcn/bitcode"
    misplaced = bitcode.is_dir() and not (root / "amdgcn/bitcode").is_dir()
    flags = (f"--rocm-device-lib-path={bitcode}",) if misplaced else ()
    return Toolkit(root, _file(root, "bin/hipcc"), flags)


def find_cuda(environ: Mapping[str, str]) -> Toolkit:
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
    spellings = [root / f"{name}{suffix}" for suffix in (".exe", ".bat", "")]
    return next((path for path in spellings if path.is_file()), root / name)


def _first_complete(roots: list[Path], *files: str) -> Path | None:
    return next((root for root in roots if all(_file(root, file).is_file() for file in files)), None)


def _listed(roots: list[Path]) -> str:
    return " or ".join(map(str, roots))
