"""Draws the report of `bench` with matplotlib: a bar for each workload, from parity with its fastest peer."""

import importlib.util
import io
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from hipattn._cli import saving, text

_CAPTION = "The fastest peer's time over hipattn's. Above 1, hipattn is faster."
# Text stays text, by which a chart is recognised, and the same report gives the same bytes.
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "hipattn", "font.size": 9}


def redraw(report_path: Path, chart_path: Path) -> None:
    saving.require_distinct(report_path, chart_path, "--from and --chart")
    try:
        save(chart_path, json.loads(report_path.read_bytes()))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise saving.Refused(f"{report_path} holds no results of `bench --json`") from error


def save(path: Path, report: Mapping[str, Any]) -> None:
    require_drawable(path, report)
    saving.write(path, _as_svg(report))


def require_drawable(path: Path, report: Mapping[str, Any]) -> None:
    """Only the chart of this GPU and path may be drawn over."""
    title, advice = _title(report), "It is left as it is: give --chart another file."
    if earlier := saving.contents(path).strip():
        try:
            labels = set(ElementTree.fromstring(earlier).itertext())
        except (ElementTree.ParseError, ValueError, LookupError):  # The last two are for its encoding.
            labels = set()
        if _CAPTION not in labels:
            raise saving.Refused(f"{path} is not a chart that `bench` drew. {advice}")
        if title not in labels:
            raise saving.Refused(f"{path} is the chart of another GPU or path. {advice}")
    saving.require_writable(path)
    if importlib.util.find_spec("matplotlib") is None:
        raise saving.Refused("--chart needs matplotlib: pip install matplotlib")


def _title(report: Mapping[str, Any]) -> str:
    device = "hipattn on {name} ({target})".format_map(report["device"])
    return device + text.path_suffix(report.get("kernel_path", "auto"))


def _as_svg(report: Mapping[str, Any]) -> bytes:
    from matplotlib import figure, style

    rows = report["workloads"]
    ratios = [row["ratios"].get("fastest", 1) for row in rows]
    with style.context(["default", _STYLE]):
        chart = figure.Figure((10, 2 + 0.2 * len(rows)), layout="constrained")
        chart.suptitle(_title(report), fontweight="bold")
        axes = chart.subplots()
        axes.set_title(", ".join(f"{name} {version}" for name, version in report["versions"].items()))
        # The axis is logarithmic, so that half as fast and twice as fast are bars of one length.
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set(xlabel=_CAPTION, xlim=(min([*ratios, 1]) / 2, max([*ratios, 1]) * 2), ylim=(len(rows), -1))
        bars = axes.barh(
            range(len(rows)),
            [ratio - 1 for ratio in ratios],
            left=1,
            color=["C0" if ratio >= 1 else "C1" for ratio in ratios],
            tick_label=[f"{row['group']}: {row['name']}" for row in rows],
        )
        axes.bar_label(bars, list(map(_verdict, rows)), padding=3)
        times = axes.secondary_yaxis("right", ylabel="\u00b5s: ours, peer")
        times.set_ticks(range(len(rows)), list(map(_times, rows)))
        svg = io.BytesIO()
        chart.savefig(svg, format="svg", metadata={"Date": None})
    return svg.getvalue()


def _verdict(row: Mapping[str, Any]) -> str:
    if row["ratios"]:
        return f"{row['ratios']['fastest']:.2f}"
    return "FAIL" if row["failure"] else "skipped" if row.get("skipped") else "no peer"


def _times(row: Mapping[str, Any]) -> str:
    if row["failure"] or row.get("skipped"):
        return ""
    peers = sorted(row["peers"].items(), key=lambda peer: peer[1])
    return f"{row['microseconds']:,.1f}" + "".join(f", {name} {time:,.1f}" for name, time in peers[:1])
