"""What one more token, 8 more channels, or a head size of 8 less costs on each workload of `bench`."""

import argparse
from collections.abc import Iterator
from dataclasses import replace

import torch

from hipattn._cli import machine, text, timing, workloads
from hipattn._cli.contenders import contenders_for
from hipattn._cli.workloads import Conv, Indexer, Workload


def neighbours(shape: Workload) -> Iterator[tuple[str, Workload]]:
    if isinstance(shape, Conv):
        yield "8 more channels", replace(shape, channels=shape.channels + 8)
        yield "8 more filters", replace(shape, filters=shape.filters + 8)
        return
    # A second query would double the work of a decoding step.
    if isinstance(shape, Indexer):
        if not shape.page_size:
            yield (
                "1 more token",
                replace(shape, tokens=shape.tokens + (shape.tokens > 1), keys=shape.keys + 1),
            )
    else:
        yield "1 more token", replace(shape, queries=shape.queries + (shape.queries > 1), keys=shape.keys + 1)
    if shape.size % 32 == 0:
        yield "head size 8 less", replace(shape, size=shape.size - 8)


def microseconds(shape: Workload, flush: torch.Tensor) -> float:
    call = contenders_for(shape, flush.device).ours
    call.run()  # Loading a kernel can't be captured.
    replay = timing.Replay(call.run)
    if complaint := call.accuracy(replay.outputs).complaint:
        raise SystemExit(f"{shape}: {complaint}")
    return replay.median_microseconds(flush)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help="as for bench (default: all)")
    wanted = parser.parse_args().workloads
    if unknown := [name for name in wanted if name not in workloads.names()]:
        parser.error(f"{unknown[0]!r} is not one of {', '.join(workloads.names())}")
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a GPU.")
    print(f"{torch.cuda.get_device_name()}, {machine.describe_versions()}\n")
    rows = [["workload", "change", "us before", "us after", "cost"]]
    with timing.timing_stream() as flush:
        for _, name, shape in workloads.select(wanted):
            before = microseconds(shape, flush)
            for change, neighbour in neighbours(shape):
                after = microseconds(neighbour, flush)
                rows.append([name, change, f"{before:.1f}", f"{after:.1f}", f"{after / before - 1:+.0%}"])
    print(text.table(rows, right_aligned=(2, 3, 4)))


if __name__ == "__main__":
    main()
