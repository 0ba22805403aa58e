"""The results of `bench`, as tables and as JSON."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from statistics import geometric_mean

from hipattn._cli import report_file, text
from hipattn._cli.ceilings import Ceilings
from hipattn._cli.report_file import Report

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
    skipped: str = ""
    """Why it was not measured, through no fault of the kernels."""
    plain_microseconds: float | None = None
    """Of hipattn's call on the same shape without the row's options, or a sparse row's backward pass."""

    @property
    def multiple_of_plain(self) -> float | None:
        if not self.microseconds or not self.plain_microseconds:
            return None
        return self.microseconds / self.plain_microseconds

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

    def share_of(self, ceilings: Ceilings | None) -> float | None:
        if not ceilings or not self.microseconds:
            return None
        return ceilings.share(self.flops, self.traffic_bytes, self.microseconds)

    @property
    def summary(self) -> str:
        return "FAIL" if self.failure else "skipped" if self.skipped else f"{self.microseconds:.1f} us"


def as_text(results: Sequence[Result], ceilings: Ceilings | None) -> str:
    parts = [
        _workload_table(results, ceilings),
        str(ceilings or "Ceilings: not measured"),
        _group_table(results),
    ]
    remarks = [f"{result.name}: {result.failure}" for result in results if result.failure]
    remarks += [f"{result.name}: skipped, as {result.skipped}" for result in results if result.skipped]
    return "\n\n".join([*parts, "\n".join(remarks)]).rstrip()


def as_sections(earlier: Report, results: Sequence[Result], ceilings: Ceilings | None) -> Report:
    """Workloads of `earlier` that this run has not timed stay, and count in their groups."""

    def fields(result: Result) -> Report:
        names = ("tflops", "gigabytes_per_second", "ratios", "multiple_of_plain")
        derived = {name: getattr(result, name) for name in names}
        return asdict(result) | derived | {"share_of_ceiling": result.share_of(ceilings)}

    rows, failures = report_file.merged_rows(
        earlier, earlier.get("workloads", []), map(fields, results), "name"
    )
    groups = _means((row["group"], row["ratios"]) for row in rows)
    if not results:
        return {}
    rows.sort(key=lambda row: list(groups).index(row["group"]))
    best = ceilings._asdict() if ceilings else earlier.get("ceilings")
    return {"workloads": rows, "groups": groups, "ceilings": best} | failures


def _workload_table(results: Sequence[Result], ceilings: Ceilings | None) -> str:
    plain_columns = ["plain us", "x plain"] if any(result.plain_microseconds for result in results) else []
    figures = ["us", *plain_columns, "TFLOP/s", "GB/s", "ceiling", "extra MB", "ratio", "flash"]
    rows = [["workload", "path", *figures, "peers: us (their time / ours)"]]
    for result in results:
        ratios = result.ratios
        plain = [text.number(result.plain_microseconds, ".1f"), text.number(result.multiple_of_plain, ".2f")]
        rows.append(
            [
                result.name,
                result.path or "-",
                text.number(result.microseconds, ".1f"),
                *(plain if plain_columns else []),
                text.number(result.tflops, ".1f"),
                text.number(result.gigabytes_per_second, ".0f"),
                text.number(result.share_of(ceilings), ".0%"),
                text.number(None if result.extra_bytes is None else result.extra_bytes / 1e6, ".2f"),
                "FAIL" if result.failure else text.number(ratios.get(_FASTEST), ".2f"),
                text.number(ratios.get("flash"), ".2f"),
                ", ".join(
                    f"{name} {time:.1f} ({text.number(ratios.get(name), '.2f')})"
                    for name, time in sorted(result.peers.items(), key=lambda peer: peer[1])
                ),
            ]
        )
    return text.table(rows, right_aligned=range(2, 2 + len(figures)))


def _group_table(results: Sequence[Result]) -> str:
    rows = [["group", "geometric mean of the peer's time / ours"]]
    for group, peers in _means((row.group, row.ratios) for row in results).items():
        size = sum(result.group == group for result in results)
        means = [
            f"{peer} {mean['ratio']:.2f}"
            + (f" ({mean['rows']} of {size} rows)" if mean["rows"] < size else "")
            for peer, mean in peers.items()
        ]
        rows.append([group, ", ".join(means) or "-"])
    return text.table(rows)


def _means(rows: Iterable[tuple[str, Mapping[str, float]]]) -> dict[str, Report]:
    """By group and peer: the geometric mean of the rows' ratios, and how many there are."""
    groups: dict[str, dict[str, list[float]]] = {}
    for group, ratios in rows:
        peers = groups.setdefault(group, {})
        for peer, ratio in ratios.items():
            peers.setdefault(peer, []).append(ratio)
    return {
        group: {peer: {"ratio": geometric_mean(each), "rows": len(each)} for peer, each in peers.items()}
        for group, peers in groups.items()
    }
