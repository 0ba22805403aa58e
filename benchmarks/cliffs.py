"""What one more token, 8 more channels, or a head size of 8 less costs."""

import argparse
import statistics
from collections.abc import Iterator
from dataclasses import replace

import torch

from hipattn._cli import machine, text, timing, workloads
from hipattn._cli.implementations import implementations_for
from hipattn._cli.masks import Mask
from hipattn._cli.workloads import Attention, Conv, Indexer, Paged, Sparse, Workload

# Most are powers of two, which fill their tiles and so have the most to lose.
OTHERS: dict[str, Workload] = {
    "causal-2k": Attention(4, 16, 16, 2048, 2048, 128, causal=True),
    "causal-8k": Attention(1, 32, 4, 8192, 8192, 128, causal=True),
    "causal-d96": Attention(2, 16, 16, 4096, 4096, 96, causal=True),
    "causal-d192": Attention(2, 16, 16, 2048, 2048, 192, causal=True),
    "full-4608": Attention(1, 24, 24, 4608, 4608, 128, layout="bhsd"),
    "full-2k-d256": Attention(2, 16, 8, 2048, 2048, 256),
    "full-2k": Attention(4, 16, 16, 2048, 2048, 64),
    "full-1k": Attention(8, 16, 16, 1024, 1024, 64),
    "full-1k-d128": Attention(8, 16, 16, 1024, 1024, 128),
    "full-512": Attention(32, 12, 12, 512, 512, 64),
    "full-256": Attention(64, 16, 16, 256, 256, 64),
    "masked-1k": Attention(4, 12, 12, 1024, 1024, 64, mask=Mask("shared-bias")),
    "fp32-1k": Attention(2, 8, 8, 1024, 1024, 64, torch.float32),
    "decode-8k": Attention(16, 32, 8, 1, 8192, 128),
    "decode-1k": Attention(128, 16, 4, 1, 1024, 64),
    "train-2k": Attention(4, 16, 16, 2048, 2048, 128, causal=True, backward=True),
    "train-1k": Attention(8, 12, 12, 1024, 1024, 64, causal=True, backward=True),
    "train-512": Attention(32, 12, 12, 512, 512, 64, backward=True),
    **{
        f"{name}-{layout}": Conv(batch, channels, side, side, filters, layout)
        for name, batch, channels, side, filters in (
            ("widen-56", 64, 64, 56, 256),
            ("narrow-28", 64, 512, 28, 128),
            ("widen-14", 64, 256, 14, 1024),
            ("narrow-7", 64, 2048, 7, 512),
            ("unet-64", 8, 320, 64, 320),
        )
        for layout in ("nchw", "nhwc")
    },
    "indexer-32k": Indexer(1, 2048, 8192, causal=True, ratio=4, pos0=30720),
    "indexer-64k": Indexer(8, 1, 65536),
    "indexer-fp8-128k": Indexer(16, 1, 131072, dtype=torch.float8_e4m3fn),
}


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
    elif isinstance(shape, Paged):
        yield "1 more token", replace(shape, keys=tuple(keys + 1 for keys in shape.keys))
    else:
        yield "1 more token", replace(shape, queries=shape.queries + (shape.queries > 1), keys=shape.keys + 1)
    if shape.size % 32 == 0 and not isinstance(shape, Sparse):  # DeepSeek fixes its head sizes
        yield "head size 8 less", replace(shape, size=shape.size - 8)


def microseconds(shape: Workload, flush: torch.Tensor) -> float:
    call = implementations_for(shape, flush.device).ours
    replay = timing.Replay(call.run)
    if complaint := call.accuracy(call.repeatable(replay.outputs)).complaint:
        raise SystemExit(f"{shape}: {complaint}")
    return replay.median_microseconds(flush)


def main(others: dict[str, Workload] = OTHERS) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help="as for bench (default: the same)")
    parser.add_argument(
        "--others", action="store_true", help="time shapes that bench lacks, in place of its own"
    )
    args = parser.parse_args()
    wanted = args.workloads
    if wanted and args.others:
        parser.error("--others takes no workloads")
    if unknown := [name for name in wanted if name not in workloads.names()]:
        parser.error(f"{unknown[0]!r} is not one of {', '.join(workloads.names())}")
    machine.announce_gpu()
    rows = [["workload", "change", "us before", "us after", "cost"]]
    shapes = others if args.others else {name: shape for _, name, shape in workloads.select(wanted)}
    costs = []
    with timing.timing_stream() as flush:
        for name, shape in shapes.items():
            before = microseconds(shape, flush)
            for change, neighbour in neighbours(shape):
                after = microseconds(neighbour, flush)
                costs.append(after / before - 1)
                rows.append([name, change, f"{before:.1f}", f"{after:.1f}", f"{costs[-1]:+.0%}"])
    print(text.table(rows, right_aligned=(2, 3, 4)))
    if costs:
        print(f"\nThe median of {len(costs)} changes costs {statistics.median(costs):+.0%}.")


if __name__ == "__main__":
    main()
