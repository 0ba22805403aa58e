"""The files that the extension is compiled from, and those that the build generates for it."""

import hashlib
import json
import re
from collections.abc import Sequence
from pathlib import Path

from build_support.selection import Selection
from build_support.targets import without_features

CONFIG_HEADER = "hipattn_build_config.h"
CONFIG_TEMPLATE = Path(__file__).parent.parent / "csrc/config" / f"{CONFIG_HEADER}.in"

_QUOTED_INCLUDE = re.compile(r'^\s*#\s*include\s*"([^"]+)"', re.MULTILINE)


def host_sources(csrc: Path, platform: str) -> list[Path]:
    emulator = "emulator" if platform == "linux" else "emulator/absent"
    parts = ("torch/*", emulator, "host/*")
    return [path for part in parts for path in sorted(csrc.glob(f"{part}/*.cpp"))]


def device_sources(csrc: Path, with_rocwmma: bool, with_alternatives: bool = True) -> list[Path]:
    return sorted(
        path
        for path in (csrc / "hip").rglob("*.hip")
        if (with_rocwmma or "rocwmma" not in path.name)
        and (with_alternatives or path.parent.name != "alternatives")
    )


def has_matrix_target(csrc: Path, targets: Sequence[str]) -> bool:
    """Only such a target can run the kernels of hip/alternatives."""
    listed = re.findall(r"defined\(__(gfx\w+)__\)", (csrc / "hip/arch/target.h").read_text(encoding="utf-8"))
    return any(name.startswith("sm_") or without_features(name) in listed for name in targets)


def emulator_headers(csrc: Path) -> list[Path]:
    """What the emulator may compile at run time, relative to `csrc`."""
    headers = (path.relative_to(csrc) for path in csrc.rglob("*.h"))
    return sorted(header for header in headers if header.parts[0] not in ("torch", "hopper"))


def config_header(selection: Selection, rocwmma_targets: Sequence[str]) -> str:
    amd_targets = dict.fromkeys(without_features(name) for name in rocwmma_targets if name.startswith("gfx"))
    values = {
        "WITH_GPU": str(int(selection.backend != "cpu")),
        "BACKEND": selection.backend,
        "TARGETS": ";".join(selection.targets),
        "CPU_REASON": json.dumps(selection.cpu_reason)[1:-1],
        "WITH_ROCWMMA": str(int(bool(rocwmma_targets))),
        "ROCWMMA_TARGETS": ";".join(rocwmma_targets),
        "ROCWMMA_DEFINES": "".join(f"#define HIPATTN_ROCWMMA_{name} 1\n" for name in amd_targets),
    }
    return re.sub(r"@HIPATTN_(\w+)@", lambda match: values[match[1]], CONFIG_TEMPLATE.read_text())


def included_files(source: Path, include_dirs: Sequence[Path]) -> list[Path]:
    """`source` and every project header that it may include, whatever the conditions around the includes."""
    found = [source]
    for file in found:
        for name in _QUOTED_INCLUDE.findall(file.read_text(encoding="utf-8")):
            candidates = ((folder / name).resolve() for folder in (file.parent, *include_dirs))
            header = next((path for path in candidates if path.is_file()), None)
            if header and header not in found:
                found.append(header)
    return found


def write_device_unit(source: Path, csrc: Path, include_dirs: Sequence[Path], unit: Path) -> None:
    """Write the file that the GPU compiler gets in place of `source`.

    torch sends only .cu files to nvcc, and tracks no headers for hipcc. The digest changes with any header,
    even one that only a single target's pass reads, and is code so that ccache sees it too.
    """
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in included_files(source, include_dirs)))
    name = source.relative_to(csrc).as_posix()
    write_if_changed(unit, f'#include "{name}"\nstatic_assert(true, "{digest.hexdigest()}");\n')


def write_if_changed(path: Path, text: str) -> None:
    if not path.is_file() or path.read_text() != text:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
