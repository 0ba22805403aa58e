"""Describes hipattn._C to torch.utils.cpp_extension."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
from setuptools import Extension

from build_support import BuildError, offload_jobs, recipe, windows
from build_support.selection import Backend, InstalledTorch, Selection, select
from build_support.toolkits import Toolkit, find_cuda, find_rocm, keep_to_rocm

# torch turns these off for its own headers' sake. Kernel files include none, and compile as under CMake.
_HALF_GUARDS = ("HALF_OPERATORS", "HALF_CONVERSIONS", "HALF2_OPERATORS", "BFLOAT16_CONVERSIONS")


def installed_torch() -> InstalledTorch:
    backend: Backend = "rocm" if torch.version.hip else "cuda" if torch.version.cuda else "cpu"

    def list_gpus() -> list[str]:
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        gpus = [torch.cuda.get_device_properties(index) for index in range(count)]
        return [gpu.gcnArchName if backend == "rocm" else f"sm_{gpu.major}{gpu.minor}" for gpu in gpus]

    return InstalledTorch(str(torch.__version__), backend, list_gpus)


def prepare_extension(name: str, csrc: Path, build_temp: Path) -> tuple[Extension, Path]:
    """Generate the build's own sources. Returns the extension and the folder for its objects."""
    selection = select(installed_torch(), os.environ)
    toolkit = _find_toolkit(selection.backend)
    # A folder for each torch: its headers keep their dates when it is upgraded, so ninja would not notice.
    build_dir = build_temp / f"{selection.backend}-torch{torch.__version__}"
    generated = build_temp.parent / "generated" / selection.backend
    _require_ninja()
    windows.accept_developer_prompt(os.environ)
    launcher = _use_ccache(csrc, build_dir)
    compiler = []
    if toolkit:
        _name_device_compiler(toolkit, launcher)
        compiler = [str(toolkit.compiler), *toolkit.flags, f"-I{toolkit.root / 'include'}"]
    device = recipe.configure(
        selection,
        csrc,
        compiler=[*launcher, *compiler],
        platform=sys.platform,
        rocwmma_include=os.environ.get("HIPATTN_ROCWMMA_INCLUDE", ""),
        header_dir=generated,
        log_dir=build_dir,
    )
    print(f"hipattn: {_summary(selection, device.rocwmma_targets)}", flush=True)

    source_dirs = [csrc.absolute(), csrc.absolute() / "include"]
    command = [*compiler, *device.flags, *(f"-I{folder}" for folder in (*source_dirs, generated))]
    write_unit = partial(write_device_unit, selection.backend, command, csrc, generated)
    with ThreadPoolExecutor(offload_jobs.most_jobs(os.environ)) as pool:
        units = list(pool.map(write_unit, [*device.kernels, *device.runtime]))

    host_flags, device_flags, libraries = extension_flags(selection.backend, sys.platform)
    device_flags += [*device.flags, *(toolkit.flags if toolkit else ())]
    if selection.backend == "rocm":
        jobs = offload_jobs.for_each_file(len(selection.targets), len(units), os.environ)
        device_flags += offload_jobs.flags(command, jobs, build_dir)

    extension = _empty_extension(name, selection.backend, toolkit)
    # Longest first: kernels, then the files that read torch's headers.
    extension.sources = [str(path) for path in (*units, *host_sources(csrc, sys.platform))]
    # ninja runs in build_dir. A relative path keeps ccache's keys the same wherever pip unpacks the source.
    extension.include_dirs[:0] = [*map(str, source_dirs), os.path.relpath(generated, build_dir)]
    if sys.platform == "win32" and selection.backend == "rocm" and toolkit:
        windows.use_clang_cl(toolkit, os.environ)
        includes = windows.take_include_flags(extension)
        host_flags += [*includes, windows.sources_flag(csrc, generated)]
        device_flags += includes
    extension.libraries += libraries
    extension.extra_compile_args = {"cxx": host_flags, "nvcc": device_flags}  # type: ignore[assignment]
    return extension, build_dir


def host_sources(csrc: Path, platform: str) -> list[Path]:
    ops = sorted(csrc.glob("torch/*.cpp"))
    return [*ops, *recipe.emulator_sources(csrc, platform), *recipe.host_sources(csrc)]


def extension_flags(backend: Backend, platform: str) -> tuple[list[str], list[str], list[str]]:
    """What a Python extension needs beyond the recipe: host flags, device flags and libraries."""
    device = [f"-U__{'HIP' if backend == 'rocm' else 'CUDA'}_NO_{name}__" for name in _HALF_GUARDS]
    if platform == "win32":
        return ["/O2", *recipe.MSVC_FLAGS], device, []
    device.append("-fvisibility=hidden" if backend == "rocm" else "-Xcompiler=-fvisibility=hidden")
    # Python's own flags, which come first, hold -g.
    return ["-O2", "-g0", "-fvisibility=hidden", "-fvisibility-inlines-hidden"], device, ["dl", "pthread"]


def write_device_unit(backend: Backend, command: list[str], csrc: Path, folder: Path, source: Path) -> Path:
    """Write the file that the GPU compiler gets in place of `source`. torch sends nvcc only .cu files."""
    name = source.relative_to(csrc)
    text = f'#include "{name.as_posix()}"\n'
    if backend == "rocm":
        # torch tracks no headers for hipcc. The digest is code, so that ccache sees it too.
        text += f'static_assert(true, "{recipe.preprocessed_digest(command, source)}");\n'
    unit = folder / name.with_name(name.name + (".hip" if backend == "rocm" else ".cu"))
    recipe.write_if_changed(unit, text)
    return unit


def _find_toolkit(backend: Backend) -> Toolkit | None:
    if backend == "cpu":
        return None
    if backend == "rocm":
        toolkit = find_rocm(os.environ, str(torch.version.hip))
        keep_to_rocm(toolkit.root, os.environ)
    else:
        toolkit = find_cuda(os.environ, torch.version.cuda)
        os.environ["CUDA_HOME"] = str(toolkit.root)
    return toolkit


def _name_device_compiler(toolkit: Toolkit, launcher: list[str]) -> None:
    """torch would run bin/hipcc or bin/nvcc, and nothing before it. Older torches don't quote that path."""
    if launcher or toolkit.compiler.name not in ("hipcc", "nvcc"):
        join = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
        os.environ.setdefault("PYTORCH_NVCC", join([*launcher, str(toolkit.compiler)]))


def _require_ninja() -> None:
    # pip's ninja is not on PATH in a virtual environment that has not been activated.
    os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", os.defpath), sysconfig.get_path("scripts")])
    if not shutil.which("ninja"):
        raise BuildError("hipattn is built with ninja, which is not on PATH. Run: pip install ninja")


def _use_ccache(csrc: Path, build_dir: Path) -> list[str]:
    """Send torch's compiler calls through ccache, if there is one. Returns what to put before a command."""
    ccache = shutil.which("ccache")
    if not ccache or sys.platform == "win32":
        return []
    # Not the project's root, which may hold the environment: torch's headers must keep their paths.
    os.environ.setdefault("CCACHE_BASEDIR", str(csrc.absolute()))
    os.environ.setdefault("CCACHE_NOHASHDIR", "1")
    # torch takes CXX as one word, so ccache stands in under the compiler's name.
    compiler = os.environ.get("CXX", "c++")
    if os.sep not in compiler and " " not in compiler:
        link = build_dir.absolute() / "ccache" / compiler
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(ccache)
        os.environ["PATH"] = os.pathsep.join([str(link.parent), os.environ["PATH"]])
    return [ccache]


def _empty_extension(name: str, backend: Backend, toolkit: Toolkit | None) -> Extension:
    """With no sources yet, because on ROCm torch would rewrite them with hipify, inside the source tree."""
    from torch.utils import cpp_extension

    create = cpp_extension.CUDAExtension if toolkit else cpp_extension.CppExtension
    extension: Extension = create(name, [])  # type: ignore[no-untyped-call]
    if toolkit:
        runtime = "amdhip64" if backend == "rocm" else "cudart"
        extension.libraries[extension.libraries.index(runtime)] = toolkit.library(runtime)
    return extension


def _summary(selection: Selection, rocwmma_targets: list[str]) -> str:
    if selection.backend == "cpu":
        return f"building the CPU ops, with no GPU code: {selection.cpu_reason}"
    return (
        f"building for {selection.backend} on {', '.join(selection.targets)}; "
        f"the rocWMMA path on {', '.join(rocwmma_targets) or 'none'}"
    )
