"""The one description of the build: its sources, flags and configuration header.

setup.py, CMake and the ISA report all follow it. For CMake's sake, it needs only the standard library.
"""

import hashlib
import json
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from build_support import BuildError
from build_support.selection import Selection
from build_support.targets import target_flags, without_features

CONFIG_HEADER = "hipattn_build_config.h"
# MSVC takes designated initialisers only in C++20. torch's headers are written for the other flags.
MSVC_FLAGS = ("/std:c++20", "/permissive-", "/Zc:__cplusplus", "/bigobj", "/utf-8", "/DNOMINMAX")
_ROCWMMA_PROBE = Path(__file__).absolute().with_name("rocwmma_probe.hip")


class DeviceBuild(NamedTuple):
    flags: list[str]  # for the GPU compiler
    rocwmma_targets: list[str]
    runtime: list[Path]  # what every program that launches kernels needs
    kernels: list[Path]


def host_sources(csrc: Path) -> list[Path]:
    return sorted(csrc.glob("host/*/*.cpp"))


def emulator_sources(csrc: Path, platform: str) -> list[Path]:
    return sorted(csrc.glob("emulator/*.cpp" if platform == "linux" else "emulator/absent/*.cpp"))


def emulator_headers(csrc: Path) -> list[Path]:
    """What the emulator may compile at run time, relative to `csrc`."""
    parts = ("emulator/device", "hip", "include")
    return sorted(path.relative_to(csrc) for part in parts for path in (csrc / part).rglob("*.h"))


def configure(
    selection: Selection,
    csrc: Path,
    *,
    compiler: Sequence[str],
    platform: str,
    rocwmma_include: str,
    header_dir: Path,
    log_dir: Path,
) -> DeviceBuild:
    """Writes the configuration header, and describes the GPU code. `platform` is as sys.platform."""
    runtime = sorted(csrc.glob("hip/runtime/*.hip"))
    # On Windows, the GPU compilers default to the static C runtime, and the host's objects use the DLL.
    is_windows = platform == "win32"
    if selection.backend == "cpu":
        write_if_changed(header_dir / CONFIG_HEADER, config_header(selection, []))
        return DeviceBuild([], [], [], [])
    if selection.backend == "cuda":
        # In C++17, nvcc gives 0 to a field that a designated initialiser skips, whatever its default.
        flags = ["-O3", "-std=c++20", "--expt-relaxed-constexpr"]
        flags += ["-DNOMINMAX", "-Xcompiler=/MD"] if is_windows else ["-Xcompiler=-fPIC"]
        rocwmma_targets = list(selection.targets)  # nvcuda::wmma serves that path
        runtime += sorted([*csrc.glob("hopper/*/*.hip"), *csrc.glob("hopper/*/*.cpp")])
    else:
        flags = ["-O3", "-std=c++17"]
        flags += ["-DNOMINMAX", "-fms-runtime-lib=dll"] if is_windows else ["-fPIC"]
        flags += _rocwmma_include_flags(rocwmma_include)
        rocwmma_targets = probe_rocwmma([*compiler, *flags], selection.targets, log_dir / "rocwmma_probe")
    write_if_changed(header_dir / CONFIG_HEADER, config_header(selection, rocwmma_targets))

    kernels = [
        path
        for path in sorted(csrc.glob("hip/**/*.hip"))
        if path not in runtime and (rocwmma_targets or "rocwmma" not in path.name)
    ]
    flags += [flag for target in selection.targets for flag in target_flags(target)]
    return DeviceBuild(flags, rocwmma_targets, runtime, kernels)


def _rocwmma_include_flags(folder: str) -> list[str]:
    if folder and not Path(folder, "rocwmma").is_dir():
        raise BuildError(f"HIPATTN_ROCWMMA_INCLUDE is {folder!r}, but must be a folder that holds rocwmma/.")
    return [f"-I{Path(folder).absolute()}"] if folder else []


def probe_rocwmma(command: Sequence[str], targets: Sequence[str], log_dir: Path) -> list[str]:
    """The targets for which a small rocWMMA kernel compiles. The compiler's output is left in `log_dir`.

    To find its header is not enough: some SDKs hold only the version header, and each rejects some GPUs.
    """
    log_dir.mkdir(parents=True, exist_ok=True)

    def compiles(target: str) -> bool:
        arguments = [*target_flags(target), "-c", str(_ROCWMMA_PROBE), "-o", str(log_dir / "probe.o")]
        with (log_dir / f"{target}.log").open("w") as log:
            return subprocess.run([*command, *arguments], stdout=log, stderr=log, check=False).returncode == 0

    return [target for target in targets if compiles(target)]


def config_header(selection: Selection, rocwmma_targets: Sequence[str]) -> str:
    macros = [f"__{without_features(name)}__" for name in rocwmma_targets if name.startswith("gfx")]
    return f"""\
// What this build holds. A file that includes this is compiled again whenever the targets change.
#pragma once

#define HIPATTN_WITH_GPU {int(selection.backend != "cpu")}
#define HIPATTN_BACKEND "{selection.backend}"
#define HIPATTN_TARGETS "{";".join(selection.targets)}"
#define HIPATTN_CPU_REASON {json.dumps(selection.cpu_reason)}
#define HIPATTN_ROCWMMA_TARGETS "{";".join(rocwmma_targets)}"
#define HIPATTN_IS_ROCWMMA_TARGET ({" || ".join(macros) or 0})
"""


def preprocessed_digest(command: Sequence[str], source: Path) -> str:
    """Of the text that HIP's compiler reads in all of its passes. Its own -M lists only the host's."""
    result = subprocess.run([*command, "-E", "-P", "-w", str(source)], stdout=subprocess.PIPE, check=False)
    if result.returncode != 0:
        raise BuildError(f"{command[0]} could not preprocess {source}.")
    return hashlib.sha256(result.stdout).hexdigest()


def write_if_changed(path: Path, text: str) -> None:
    if not path.is_file() or path.read_text(encoding="utf-8") != text:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
