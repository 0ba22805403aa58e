"""GPU targets: the table of AMD's, and lists as users write them. Run it to print the emulated ones."""

import re
from collections.abc import Mapping
from pathlib import Path

from build_support import BuildError

OLDEST_SM = 80

_TABLE = Path(__file__).parent.parent / "csrc/include/hipattn/targets.h"
_AMD_TARGET = re.compile(r"gfx\d{1,2}\d[0-9a-f](:(xnack|sramecc)[+-]){0,2}")
_NVIDIA_TARGET = re.compile(r"(?:(\d+)\.(\d)|sm_(\d+)(\d))[af]?(\+PTX)?")
_NVIDIA_NAMES = {
    "Ampere": "8.0 8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 10.3 12.0 12.1+PTX",
}


def table_rows() -> list[tuple[str, str, str]]:
    """Each target's name, family and emulated compute units."""
    return re.findall(r"ROW\((\w+), +(\w+), +\d+, +(\d+)\)", _TABLE.read_text(encoding="utf-8"))


def emulated_targets() -> dict[str, str]:
    """With their families."""
    return {name: family for name, family, compute_units in table_rows() if compute_units != "0"}


def split_list(text: str) -> list[str]:
    """The distinct entries, in order. Semicolons, commas and spaces all separate.

    "native" asks for the GPUs present, as an empty list does.
    """
    entries = list(dict.fromkeys(re.findall(r"[^;,\s]+", text)))
    return [] if entries == ["native"] else entries


def without_features(target: str) -> str:
    return target.partition(":")[0]


def amd_variable(environ: Mapping[str, str]) -> str:
    """The one that lists the AMD targets."""
    return "HIPATTN_ROCM_ARCH" if environ.get("HIPATTN_ROCM_ARCH", "").strip() else "PYTORCH_ROCM_ARCH"


def parse_amd_targets(text: str, variable: str) -> list[str]:
    targets = split_list(text)
    for target in targets:
        if not _AMD_TARGET.fullmatch(target):
            raise BuildError(
                f"{variable} holds {target!r}, which is not an exact AMD target. "
                'It takes a list such as "gfx942;gfx1201" or "gfx90a:xnack-".'
            )
    return targets


def parse_nvidia_targets(text: str, variable: str) -> list[str]:
    """As "sm_80+PTX" and "sm_90", oldest first."""
    suffixes: dict[int, str] = {}
    for entry in split_list(" ".join(_NVIDIA_NAMES.get(word, word) for word in split_list(text))):
        match = _NVIDIA_TARGET.fullmatch(entry)
        if not match:
            raise BuildError(
                f"{variable} holds {entry!r}, which is not a target that hipattn knows. "
                'It takes a list of 8.0 and newer, such as "8.0;9.0+PTX" or "sm_80;sm_90+PTX".'
            )
        sm = int(match[1] + match[2]) if match[1] else int(match[3] + match[4])
        if sm < OLDEST_SM:
            raise BuildError(
                f"{variable} holds {entry!r}, but hipattn needs compute capability 8.0 or newer. "
                "Take it out of the list."
            )
        suffixes[sm] = match[5] or suffixes.get(sm, "")
    return [f"sm_{sm}{suffix}" for sm, suffix in sorted(suffixes.items())]


def target_flags(target: str) -> list[str]:
    if not target.startswith("sm_"):
        return [f"--offload-arch={target}"]
    sm, _, ptx = target.removeprefix("sm_").partition("+")
    # Only sm_90a has all of that GPU's instructions. Its PTX would not run on later GPUs, so PTX stays sm_90.
    machine = "90a" if sm == "90" else sm
    flags = [f"-gencode=arch=compute_{machine},code=sm_{machine}"]
    return [*flags, f"-gencode=arch=compute_{sm},code=compute_{sm}"] if ptx else flags


if __name__ == "__main__":
    print(";".join(emulated_targets()))
