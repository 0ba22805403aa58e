"""Writes the recipe as CMake variables, into recipe.cmake in the build folder, for cmake/Backend.cmake."""

import sys
from collections.abc import Iterable
from pathlib import Path

from build_support import BuildError, recipe, targets
from build_support.selection import select_exactly


def main(backend: str, listed: str, platform: str, rocwmma_include: str, folder: str, *compiler: str) -> None:
    csrc, build = Path("csrc").absolute(), Path(folder)
    selection = select_exactly(backend, listed)
    device = recipe.configure(
        selection,
        csrc,
        compiler=compiler,
        platform=platform,
        rocwmma_include=rocwmma_include,
        header_dir=build / "generated",
        log_dir=build,
    )
    variables: dict[str, Iterable[str | Path]] = {
        "TARGETS": selection.targets,
        "ROCWMMA_TARGETS": device.rocwmma_targets,
        "EMULATED_TARGETS": targets.emulated_targets(),
        "MSVC_FLAGS": recipe.MSVC_FLAGS,
        "DEVICE_FLAGS": device.flags,
        "HOST_SOURCES": recipe.host_sources(csrc),
        "EMULATOR_SOURCES": recipe.emulator_sources(csrc, platform),
        "EMULATOR_HEADERS": recipe.emulator_headers(csrc),
        "RUNTIME_SOURCES": device.runtime,
        "KERNEL_SOURCES": device.kernels,
    }
    lines = []
    for name, values in variables.items():
        words = (value.as_posix() if isinstance(value, Path) else value for value in values)
        lines.append(f"set(HIPATTN_{name} [==[{';'.join(words)}]==])\n")
    recipe.write_if_changed(build / "recipe.cmake", "".join(lines))


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except BuildError as error:
        sys.exit(str(error))
