"""The last lines of `bench`, which say in words whether hipattn is faster."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hipattn._cli import packages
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
    lines = ["No peer was timed beside a right result, so there is no verdict on speed."]
    if compared:
        lines = [_tally("the fastest peer", [each.ratio for each in compared])]
    if wins:
        ratio, workload, peer = max(wins)
        lines.append(f"It gains most on {workload}, where it is {ratio:.1f} times as fast as {peer}.")
    if losses:
        ratio, workload, peer = min(losses)
        lines.append(f"It loses most on {workload}, where {peer} is {1 / ratio:.1f} times as fast.")
    lines += [line for peer in packages.MODULES for line in _of_package(peer, results)]
    alone = [result.name for result in results if not result.failure and not _with_fastest_peer(result)]
    if compared and alone:
        lines.append(f"There is no comparison for {', '.join(alone)}.")
    if failed := [result.name for result in results if result.failure]:
        lines.append(f"It failed on {', '.join(failed)}, so don't use it for such calls on this GPU.")
    return "\n".join(lines)


def _tally(peer: str, ratios: Sequence[float]) -> str:
    wins, losses = sum(ratio > _TIE for ratio in ratios), sum(ratio < 1 / _TIE for ratio in ratios)
    return (
        f"Beside {peer}, hipattn is faster on {wins} of {len(ratios)} workloads, slower on {losses}, "
        f"and within {_TIE - 1:.0%} on {len(ratios) - wins - losses}."
    )


def _of_package(peer: str, results: Sequence[Result]) -> Iterator[str]:
    """Whoever installed it wants to know of it, also if it is not the fastest or does not work."""
    if ratios := [result.ratios[peer] for result in results if peer in result.ratios]:
        yield _tally(peer, ratios)
    if absent := [result for result in results if peer in result.absent_peers]:
        reason = absent[0].absent_peers[peer].partition("\n")[0]
        others = f" and {len(absent) - 1} more" if absent[1:] else ""
        yield f"{peer} is left out of {absent[0].name} ({reason}){others}."


def _with_fastest_peer(result: Result) -> _Comparison | None:
    ratios = result.ratios
    others = (peer for peer in result.peers if peer != _OURSELVES and peer in ratios)
    return min((_Comparison(ratios[peer], result.name, peer) for peer in others), default=None)
