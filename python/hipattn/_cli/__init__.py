"""`python -m hipattn`: its arguments and exit status."""

import argparse
import os
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from hipattn._cli import (
    bench,
    chart,
    check,
    faults,
    info,
    own_shape,
    run,
    saving,
    status,
    tune,
    tune_calls,
    workloads,
)
from hipattn._cli.implementations import PEERS
from hipattn._cli.machine import Unusable
from hipattn.testing import emulated_targets


def main(argv: Sequence[str] | None = None, *, supervised: bool = False) -> int:
    """With `supervised`, kernels run in a second process, whose faults the command survives."""
    parser = _parser()
    argv = sys.argv[1:] if argv is None else argv
    if argv and argv[0] == "run":
        return _run(parser, argv)
    args = parser.parse_args(argv)
    timeout = getattr(args, "timeout", None) if supervised else None
    try:
        if args.command == "check":
            return check.run(args.faults, args.target, args.json, timeout, args.path)
        if args.command == "bench":
            return _bench(parser, args, timeout)
        if args.command == "tune":
            return tune.run(args.kernels, timeout)
        return info.run()
    except (Unusable, saving.Refused, OSError) as error:
        print(f"hipattn {args.command}: {error}", file=sys.stderr)
        return status.FAILED


def _run(parser: argparse.ArgumentParser, argv: Sequence[str]) -> int:
    # argparse would read the program's own options, and drop a `--` among them.
    own = 3 if "-m" in argv[1:2] else 2
    args = parser.parse_args(argv[:own])
    if not args.is_module and not os.path.exists(args.program):
        parser.error(f"there is no file {args.program}")
    return run.run(args.program, args.is_module, argv[own:])


def _bench(parser: argparse.ArgumentParser, args: argparse.Namespace, timeout: float | None) -> int:
    try:
        own = own_shape.row_of(args)
    except ValueError as error:
        parser.error(str(error))
    if args.saved:
        if not args.chart or args.json or args.workloads or args.path != "auto" or args.peers is not None:
            parser.error(
                "bench --from needs --chart, and takes neither --json, --path, --peers nor workloads"
            )
        chart.redraw(args.saved, args.chart)
        return 0
    rows = [own] if own else workloads.select(args.workloads)
    return bench.run(rows, args.peers, args.json, args.chart, timeout, args.path)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m hipattn")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary)

    command("info", "Print the build, the devices, and the path that each op takes.")

    running = command("run", "Run a Python program under hipattn.patch(), and then print the patch's report.")
    running.add_argument("-m", dest="is_module", action="store_true", help="PROGRAM is the name of a module")
    running.add_argument("program", metavar="PROGRAM", help="a script, which gets all the arguments after it")

    checking = command("check", "Run the known faults of AMD kernels against float64.")
    _add_names(checking, "faults", "FAULT", list(faults.FAULTS))
    checking.add_argument(
        "--target",
        action="append",
        choices=["gpu", *emulated_targets(), "all"],
        default=[],
        help="the GPU, an emulated target, or all emulated targets; may be repeated (default: the GPU, or "
        "with none, an emulated target of each kind)",
    )

    timing = command("bench", "Time the ops on the GPU, beside torch's, flash-attn's and aiter's.")
    _add_names(timing, "workloads", "WORKLOAD", workloads.names(), default="all but options")
    for each in (checking, timing):
        each.add_argument(
            "--json", type=Path, metavar="FILE", help="add the results to FILE; check and bench can share one"
        )
        each.add_argument(
            "--path",
            choices=["auto", "portable", "scalar"],
            default="auto",
            help="run under this kernel_path; portable takes the bodies that AMD GPUs run (default: auto)",
        )
    timing.add_argument(
        "--chart", type=Path, metavar="FILE", help="draw the results in FILE, as SVG, with matplotlib"
    )
    timing.add_argument(
        "--from", dest="saved", type=Path, metavar="FILE", help="time nothing, and chart what --json saved"
    )
    timing.add_argument(
        "--peers",
        type=_peers,
        metavar="PEER,...",
        help=f"time only these of {', '.join(PEERS)}; or none (default: all, but flex only for options and a "
        "shape of your own, math only where no other of torch's runs, and a package only if it is installed)",
    )
    own_shape.add_flags(timing)

    tuning = command("tune", "Check and time each kernel's candidates on the GPU, and save the fastest.")
    _add_names(tuning, "kernels", "KERNEL", list(tune_calls.KERNELS))
    for each in (checking, timing, tuning):
        each.add_argument(
            "--timeout",
            type=_seconds,
            default=300,
            metavar="SECONDS",
            help="how long one step of a case may take before it counts as hung (default: %(default)s)",
        )
    return parser


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) <= threading.TIMEOUT_MAX:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")


def _peers(text: str) -> list[str]:
    names = [] if text == "none" else text.split(",")
    if unknown := [name for name in names if name not in PEERS]:
        raise argparse.ArgumentTypeError(
            f"{unknown[0]!r} is not one of {', '.join(PEERS)}, or none by itself"
        )
    return names


def _add_names(
    parser: argparse.ArgumentParser, dest: str, metavar: str, names: list[str], default: str = "all"
) -> None:
    listed = ", ".join(names)

    # Before Python 3.12, `choices` rejects an empty list of positional arguments.
    def known(name: str) -> str:
        if name not in names:
            raise argparse.ArgumentTypeError(f"{name!r} is not one of {listed}")
        return name

    parser.add_argument(
        dest, nargs="*", type=known, metavar=metavar, help=f"any of {listed} (default: {default})"
    )
