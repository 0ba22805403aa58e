"""Describes hipattn._C to torch.utils.cpp_extension."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import torch
from setuptools import Extension

from build_support import BuildError, offload_jobs, rocwmma, sources
from build_support.flags import flags_for
from build_support.selection import Backend, InstalledTorch, Selection, select
from build_support.toolkits import Toolkit, find_cuda, find_rocm, keep_to_rocm

FLAGS = flags_for(sys.platform)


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
    launcher = _use_ccache(csrc, build_dir)
    if toolkit:
        _name_device_compiler(toolkit, launcher)

    flags, rocwmma_targets = _device_options(selection, toolkit, launcher, build_dir)
    sources.write_if_changed(
        generated / sources.CONFIG_HEADER, sources.config_header(selection, rocwmma_targets)
    )
    source_dirs = [csrc.absolute(), csrc.absolute() / "include"]
    units = []
    if toolkit:
        suffix = ".hip" if selection.backend == "rocm" else ".cu"
        with_alternatives = sources.has_matrix_target(csrc, selection.targets)
        kernels = sources.device_sources(csrc, bool(rocwmma_targets), with_alternatives)
        if selection.backend == "cuda":
            kernels += sorted([*csrc.glob("hopper/*/*.hip"), *csrc.glob("hopper/*/*.cpp")])
        for source in kernels:
            units.append(generated / source.relative_to(csrc).with_suffix(suffix))
            sources.write_device_unit(source, csrc, [*source_dirs, generated], units[-1])
    if toolkit and selection.backend == "rocm":
        jobs = offload_jobs.for_each_file(len(selection.targets), len(units), os.environ)
        flags += offload_jobs.flags([str(toolkit.compiler), *flags], jobs, build_dir)
    print(f"hipattn: {_summary(selection, rocwmma_targets)}", flush=True)

    extension = _empty_extension(name, selection.backend, toolkit)
    # Longest first: kernels, then the files that read torch's headers.
    extension.sources = [str(path) for path in (*units, *sources.host_sources(csrc, sys.platform))]
    # ninja runs in build_dir. A relative path keeps ccache's keys the same wherever pip unpacks the source.
    extension.include_dirs[:0] = [*map(str, source_dirs), os.path.relpath(generated, build_dir)]
    extension.libraries += FLAGS.libraries
    extension.extra_compile_args = {"cxx": list(FLAGS.host), "nvcc": flags}  # type: ignore[assignment]
    return extension, build_dir


def _find_toolkit(backend: Backend) -> Toolkit | None:
    if backend == "cpu":
        return None
    if backend == "rocm":
        toolkit = find_rocm(os.environ, str(torch.version.hip))
        keep_to_rocm(toolkit.root, os.environ)
    else:
        toolkit = find_cuda(os.environ)
        os.environ["CUDA_HOME"] = str(toolkit.root)
    return toolkit


def _name_device_compiler(toolkit: Toolkit, launcher: list[str]) -> None:
    """torch would run bin/hipcc or bin/nvcc, and nothing before it."""
    if launcher or toolkit.compiler.stem == "amdclang++":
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


def _device_options(
    selection: Selection, toolkit: Toolkit | None, launcher: list[str], build_dir: Path
) -> tuple[list[str], list[str]]:
    """The GPU compiler's flags, and the targets that get the rocWMMA path."""
    if toolkit is None:
        return [], []
    if selection.backend == "cuda":
        return [*FLAGS.nvcc, *selection.target_flags], list(selection.targets)
    flags = [*FLAGS.hipcc, *toolkit.flags, *rocwmma.include_flags(os.environ)]
    command = [*launcher, str(toolkit.compiler), *flags, f"-I{toolkit.root / 'include'}"]
    supported = rocwmma.probe_targets(command, selection.targets, build_dir / "rocwmma_probe")
    return [*flags, *selection.target_flags], supported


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
        return f"building the CPU ops and the emulator, with no GPU code: {selection.cpu_reason}"
    return (
        f"building for {selection.backend} on {', '.join(selection.targets)}; "
        f"the rocWMMA path on {', '.join(rocwmma_targets) or 'none'}"
    )
