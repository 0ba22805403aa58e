"""The last lines of `bench`, which say in words whether hipattn is faster."""

from collections.abc import Sequence
from typing import NamedTuple

from hipattn._cli.report import Result

_TIE = 1.1  # a busy GPU's times differ by this much between runs
_OURSELVES = "bf16"  # the peer of the fp8 rows is hipattn on another type


class _Comparison(NamedTuple):
    ratio: float
    workload: str
    peer: str


def in_words(results: Sequence[Result]) -> str:
    compared = [each for result in results if (each := _with_fastest_peer(result))]
    wins = [each for each in compared if each.ratio > _TIE]
    losses = [each for each in compared if each.ratio < 1 / _TIE]
    ties = len(compared) - len(wins) - len(losses)
    lines = ["No peer was timed beside a right result, so there is no verdict on speed."]
    if compared:
        lines = [
            f"Beside the fastest peer, hipattn is faster on {len(wins)} of {len(compared)} workloads, "
            f"slower on {len(losses)}, and within {_TIE - 1:.0%} on {ties}."
        ]
    if wins:
        ratio, workload, peer = max(wins)
        lines.append(f"It gains most on {workload}, where it is {ratio:.1f} times as fast as {peer}.")
    if losses:
        ratio, workload, peer = min(losses)
        lines.append(f"It loses most on {workload}, where {peer} is {1 / ratio:.1f} times as fast.")
    if failed := [result.name for result in results if result.failure]:
        lines.append(f"It failed on {', '.join(failed)}, so don't use it for such calls on this GPU.")
    return "\n".join(lines)


def _with_fastest_peer(result: Result) -> _Comparison | None:
    ratios = result.ratios
    others = (peer for peer in result.peers if peer != _OURSELVES and peer in ratios)
    return min((_Comparison(ratios[peer], result.name, peer) for peer in others), default=None)
