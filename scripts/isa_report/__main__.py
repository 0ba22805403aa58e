"""Compiles the kernels for AMD targets, prints what each uses, and fails if one is past its budget."""

import argparse
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from build_support import recipe
from build_support.selection import Selection

from .budgets import faults_of, missing_kernels
from .code_object import llvm_bin_of
from .cycles import model_passes
from .kernels import Kernel, read_kernels
from .targets import TARGETS

CSRC = Path(__file__).resolve().parent.parent.parent / "csrc"
_ROW = "{:<52}{:>10}{:>8}{:>7}{:>6} |{:>7}{:>7}{:>5}{:>7}{:>11}{:>10} |{:>7}{:>6} |{:>11}"


def compile_unit(command: list[str], source: Path, folder: Path) -> Path:
    """Does nothing if neither the command nor the text that it reads has changed."""
    code_object = folder / f"{source.parent.name}_{source.stem}.co"
    version = subprocess.check_output([command[0], "--version"], text=True)
    inputs = repr((command, version, recipe.preprocessed_digest(command, source)))
    stamp = code_object.with_suffix(".inputs")
    if not (code_object.is_file() and stamp.is_file() and stamp.read_text() == inputs):
        stamp.unlink(missing_ok=True)
        subprocess.run([*command, "-c", source, "-o", code_object], check=True)
        stamp.write_text(inputs)
    return code_object


def budgeted_units(units: list[Path], target: str, folder: Path) -> list[Path]:
    """Writes a file for each kernel body, with only the instances that have a budget on the target."""
    texts = [unit.read_text() for unit in units]
    sets: dict[str, list[str]] = {}
    for index, name in enumerate(missing_kernels([], target)):
        body, dtype, path, size, variant = re.findall(r"\w+", name)
        arguments = f"{body}, DType::{dtype}, KernelPath::{path}, Ints<{size}>, Ints<{variant}>"
        sets.setdefault(body, []).append(f'const KernelSet<{arguments}> kernel_{index}("{body}");')
    written = []
    for body, lines in sets.items():
        if includes := re.findall(r"(?m)^#include .*", "".join(text for text in texts if body in text)):
            written.append(folder / "budgeted" / f"{body}.hip")
            source = [*dict.fromkeys(includes), "namespace hipattn::kernels {", *lines, "}\n"]
            recipe.write_if_changed(written[-1], "\n".join(source))
    return written


def row_of(kernel: Kernel, matrix_use: float | None) -> str:
    loop = kernel.loop
    per_score = [f"{kernel.per_score(count):.2f}" if loop.matrix else "" for count in (loop.vector, loop.lds)]
    resources = kernel.vgprs, kernel.scratch_bytes, kernel.lds_bytes, f"{kernel.waves_per_simd:g}"
    counts = loop.matrix, loop.vector, loop.lds, loop.memory, loop.overlapped, loop.in_flight
    return _ROW.format(
        kernel.name, *resources, *counts, *per_score, "" if matrix_use is None else f"{matrix_use:.0%}"
    )


def report(target: str, options: argparse.Namespace) -> list[str]:
    """Prints a target's table, and returns its faults."""
    folder = options.out / target
    device = recipe.configure(
        Selection("rocm", (target,)),
        CSRC,
        compiler=[options.hipcc],
        platform=sys.platform,
        rocwmma_include=os.environ.get("HIPATTN_ROCWMMA_INCLUDE", ""),
        header_dir=folder,
        log_dir=folder,
    )
    command = [options.hipcc, *device.flags, "--cuda-device-only", "--no-gpu-bundle-output"]
    command += ["-DHIPATTN_ISA_REPORT", *(f"-I{path}" for path in (CSRC, CSRC / "include", folder))]
    units = [
        source for source in device.kernels if any(part in source.as_posix() for part in options.only or [""])
    ]
    if options.budgeted:
        units = budgeted_units(units, target, folder)

    def kernels_in(source: Path) -> list[Kernel]:
        return read_kernels(compile_unit(command, source, folder), target, options.llvm_bin)

    with ThreadPoolExecutor(options.jobs) as pool:
        kernels = [kernel for unit in pool.map(kernels_in, units) for kernel in unit]
    faults = [f"{target}: {kernel.name} {fault}" for kernel in kernels for fault in faults_of(kernel)]
    try:
        passes = list(model_passes(kernels, target))
    except ValueError as error:
        passes = []
        faults.append(f"{target}: nothing was modelled, as {error}")
    matrix_use = {name: each.matrix_use for one in reversed(passes) for name, each in one.estimates.items()}
    print(f"\n{target:<84}| main loop{'| for each score':>54}| modelled")
    counts = "matrix", "vector", "LDS", "memory", "overlapped", "in flight"
    print(_ROW.format("", "VGPRs", "scratch", "LDS", "waves", *counts, "vector", "LDS", "matrix use"))
    print(*(row_of(kernel, matrix_use.get(kernel.name)) for kernel in kernels), *passes, sep="\n", flush=True)
    if options.stalls:
        for name, estimate in (item for one in passes for item in one.estimates.items()):
            print(f"\n{name} on {target}\n{estimate.stall_profile()}")
    faults += [f"{target}: {one.fault}" for one in passes if one.fault]
    if not kernels:
        faults.append(f"{target}: no kernel was compiled")
    if not options.only:
        faults += [
            f"{target}: {name} has a budget, but was not compiled"
            for name in missing_kernels(kernels, target)
        ]
    return faults


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m scripts.isa_report", description=__doc__)
    parser.add_argument("--hipcc", default="hipcc")
    parser.add_argument("--targets", nargs="+", choices=list(TARGETS), default=list(TARGETS))
    files = parser.add_mutually_exclusive_group()
    files.add_argument("--only", nargs="*", help="parts of the paths of the .hip files to compile")
    files.add_argument("--budgeted", action="store_true", help="only the kernels that have budgets")
    parser.add_argument("--stalls", action="store_true", help="say where each modelled loop idles")
    parser.add_argument("--out", type=Path, default=Path("build/isa"))
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    options = parser.parse_args(arguments)
    options.llvm_bin = llvm_bin_of(options.hipcc)
    faults = [fault for target in options.targets for fault in report(target, options)]
    print("", *faults or ["Every kernel is within its budget."], sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
