"""The results of `bench`, as tables and as JSON."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from statistics import geometric_mean

from hipattn._cli import text
from hipattn._cli.ceilings import Ceilings

_FASTEST = "fastest"


@dataclass
class Result:
    name: str
    group: str
    flops: float
    traffic_bytes: int
    path: str | None = None
    kernel: str | None = None
    microseconds: float | None = None
    extra_bytes: int | None = None
    error: float | None = None
    limit: float | None = None
    peers: dict[str, float] = field(default_factory=dict)
    """Microseconds."""
    absent_peers: dict[str, str] = field(default_factory=dict)
    """The reason for each."""
    failure: str = ""

    @property
    def ratios(self) -> dict[str, float]:
        """Each peer's time over ours, and the fastest's. A wrong result has none."""
        if self.failure or not self.microseconds or not self.peers:
            return {}
        times = {_FASTEST: min(self.peers.values()), **self.peers}
        return {name: time / self.microseconds for name, time in times.items()}

    @property
    def tflops(self) -> float | None:
        return self.flops / self.microseconds / 1e6 if self.microseconds else None

    @property
    def gigabytes_per_second(self) -> float | None:
        return self.traffic_bytes / self.microseconds / 1e3 if self.microseconds else None

    def share_of(self, ceilings: Ceilings) -> float | None:
        return (
            ceilings.share(self.flops, self.traffic_bytes, self.microseconds) if self.microseconds else None
        )

    @property
    def summary(self) -> str:
        return "FAIL" if self.failure else f"{self.microseconds:.1f} us"


def as_text(results: Sequence[Result], ceilings: Ceilings) -> str:
    parts = [_workload_table(results, ceilings), str(ceilings), _group_table(results)]
    remarks = [f"{result.name}: {result.failure}" for result in results if result.failure]
    return "\n\n".join([*parts, "\n".join(remarks)]).rstrip()


def as_sections(results: Sequence[Result], ceilings: Ceilings) -> dict[str, object]:
    def fields(result: Result) -> dict[str, object]:
        derived = {name: getattr(result, name) for name in ("tflops", "gigabytes_per_second", "ratios")}
        return asdict(result) | derived | {"share_of_ceiling": result.share_of(ceilings)}

    groups = {
        group: {
            peer: {"ratio": geometric_mean(ratios), "rows": len(ratios)} for peer, ratios in peers.items()
        }
        for group, peers in _ratios_by_group(results).items()
    }
    return {"workloads": list(map(fields, results)), "groups": groups, "ceilings": ceilings._asdict()}


def _workload_table(results: Sequence[Result], ceilings: Ceilings) -> str:
    figures = ["us", "TFLOP/s", "GB/s", "ceiling", "extra MB", "ratio"]
    rows = [["workload", "path", *figures, "peers: us (their time / ours)"]]
    for result in results:
        ratios = result.ratios
        rows.append(
            [
                result.name,
                result.path or "-",
                text.number(result.microseconds, ".1f"),
                text.number(result.tflops, ".1f"),
                text.number(result.gigabytes_per_second, ".0f"),
                text.number(result.share_of(ceilings), ".0%"),
                text.number(None if result.extra_bytes is None else result.extra_bytes / 1e6, ".2f"),
                "FAIL" if result.failure else text.number(ratios.get(_FASTEST), ".2f"),
                ", ".join(
                    f"{name} {time:.1f} ({text.number(ratios.get(name), '.2f')})"
                    for name, time in sorted(result.peers.items(), key=lambda peer: peer[1])
                ),
            ]
        )
    return text.table(rows, right_aligned=range(2, 2 + len(figures)))


def _group_table(results: Sequence[Result]) -> str:
    rows = [["group", "geometric mean of the peer's time / ours"]]
    for group, peers in _ratios_by_group(results).items():
        size = sum(result.group == group for result in results)
        means = [
            f"{peer} {geometric_mean(ratios):.2f}"
            + (f" ({len(ratios)} of {size} rows)" if len(ratios) < size else "")
            for peer, ratios in peers.items()
        ]
        rows.append([group, ", ".join(means) or "-"])
    return text.table(rows)


def _ratios_by_group(results: Sequence[Result]) -> dict[str, dict[str, list[float]]]:
    groups: dict[str, dict[str, list[float]]] = {}
    for result in results:
        peers = groups.setdefault(result.group, {})
        for peer, ratio in result.ratios.items():
            peers.setdefault(peer, []).append(ratio)
    return groups
