"""Prints the modelled cycles and stalls of one main loop, in any code object."""

import argparse
import re
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ..code_object import llvm_bin_of, read_code_object
from ..targets import TARGETS
from .estimate import estimate
from .instructions import decode
from .paths import loop_path, matrix_loops
from .timings import TIMINGS


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m scripts.isa_report.cycle_model", description=__doc__)
    add_addresses = partial(parser.add_argument, type=partial(int, base=16), nargs="+", default=[])
    parser.add_argument("target", choices=list(TIMINGS))
    parser.add_argument("file", type=Path, help="a code object")
    parser.add_argument("kernel", nargs="?", default="", help="a regular expression in its mangled name")
    parser.add_argument("--hipcc", default="hipcc", help="or any clang, to find LLVM's tools")
    parser.add_argument("--waves", type=int, help="of a workgroup; by default its launch bound")
    parser.add_argument("--workgroups", type=int, help="resident ones; by default what VGPRs and LDS allow")
    add_addresses("--loop", help="its first address; a second is for the later half of the waves")
    add_addresses("--take", help="addresses of branches that are taken")
    add_addresses("--fall", help="and of those that are not")
    parser.add_argument("--masked", action="store_true", help="the later half skips code under a lane mask")
    parser.add_argument("--lag", type=int, default=0, help="barriers that the later half passes first")
    parser.add_argument("--without", help="a regular expression for opcodes to leave out")
    parser.add_argument("--set", nargs="+", default=[], metavar="NAME=N", help="changes a field of Timings")
    return parser


def main(arguments: list[str]) -> None:
    parser = make_parser()
    options = parser.parse_args(arguments)
    settings = (setting.split("=") for setting in options.set)
    changes: dict[str, Any] = {name: int(value) for name, value in settings}
    timings = replace(TIMINGS[options.target], **changes)
    kernels = read_code_object(options.file, llvm_bin_of(options.hipcc))
    matches = [kernel for kernel in kernels if re.search(options.kernel, kernel.symbol)]
    if len(matches) != 1:
        parser.error("\n".join([f"{len(matches)} kernels match, among:", *(each.symbol for each in kernels)]))
    (kernel,) = matches
    if kernel.lanes != timings.lanes:
        parser.error(f"only waves of {timings.lanes} lanes are modelled on {options.target}")

    code = decode(kernel.disassembly, timings)
    heads = options.loop or [path[0].address for path in matrix_loops(code)[:1]] or [-1]
    forced = dict.fromkeys(options.take, True) | dict.fromkeys(options.fall, False)
    paths = [loop_path(code, heads[0], forced), loop_path(code, heads[-1], forced, options.masked)]
    if options.without:
        paths = [[each for each in path if not re.match(options.without, each.opcode)] for path in paths]
    if not all(any(each.flop for each in path) for path in paths):
        parser.error("no loop that multiplies was found")

    waves = options.waves or kernel.threads // kernel.lanes
    fitting = TARGETS[options.target].resident_workgroups(
        waves * kernel.lanes, kernel.vgprs, kernel.lds_bytes
    )
    workgroups = options.workgroups or max(1, fitting)
    print(f"{workgroups} x {waves} waves")
    print(estimate(timings, paths, waves, workgroups, options.lag).stall_profile())


if __name__ == "__main__":
    main(sys.argv[1:])
