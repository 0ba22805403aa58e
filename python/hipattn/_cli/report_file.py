"""The JSON file that `check` and `bench` share, so that one file tells all about a machine."""

import json
import platform
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch

from hipattn import _C
from hipattn._cli import machine, saving

Report = dict[str, Any]

_ADVICE = "It is left as it is: give --json another file."


class ReportFile:
    """Made before the work, so that a bad path shows at once, and a GPU that faults is already described.

    `sections` gives a report's own sections with this run's results so far added. `planned` names them all.
    """

    def __init__(
        self,
        path: Path | None,
        sections: Callable[[Report], Report],
        planned: Sequence[str],
        kernel_path: str,
    ) -> None:
        self._path = path
        self._sections = sections
        self._planned = planned
        self._header = header(kernel_path)
        if path and not saving.is_stream(path):
            self.save(planned)

    def save_progress(self, unfinished: Sequence[str]) -> None:
        """A failure here stops no work. If it lasts, `save` raises it once the results are printed."""
        if self._path and not saving.is_stream(self._path):
            with suppress(OSError, saving.Refused):
                self.save(unfinished)

    def save(self, unfinished: Sequence[str] = ()) -> Report:
        """Returns the whole report."""
        if not (path := self._path):
            return self._added_to(self._header, unfinished)
        report: Report = {}

        def new_contents() -> bytes:
            try:
                report.update(self._added_to(self._earlier(path), unfinished))
            except (ValueError, LookupError, TypeError, AttributeError) as error:
                raise saving.Refused(f"{path} is not a report of hipattn's. {_ADVICE}") from error
            return json.dumps(report, indent=1).encode() + b"\n"

        saving.replace(path, new_contents)
        return report

    def _earlier(self, path: Path) -> Report:
        contents = saving.contents(path)
        earlier: Report = json.loads(contents) if contents.strip() else self._header
        earlier.setdefault("kernel_path", "auto")
        if differing := [key for key, value in self._header.items() if earlier[key] != value]:
            if differing == ["kernel_path"]:
                raise saving.Refused(f"{path} is the report of `--path {earlier['kernel_path']}`. {_ADVICE}")
            there, here = (json.dumps(report[differing[0]]) for report in (earlier, self._header))
            raise saving.Refused(
                f"{path} is the report of another machine or build: its `{differing[0]}` is {there}, "
                f"and this one's is {here}. {_ADVICE}"
            )
        return earlier

    def _added_to(self, earlier: Report, unfinished: Sequence[str]) -> Report:
        report = earlier | self._sections(earlier)
        of_other_runs = [name for name in report.pop("unfinished", []) if name not in self._planned]
        if names := [*unfinished, *of_other_runs]:
            report["unfinished"] = names
        return report


def header(kernel_path: str) -> Report:
    return {
        "versions": machine.versions(),
        "system": platform.platform(),
        "build": {"backend": _C.BACKEND, "targets": _C.TARGETS, "rocwmma_targets": _C.ROCWMMA_TARGETS},
        "device": _device(),
        "kernel_path": kernel_path,
    }


def merged_rows(
    earlier: Report, old_rows: Iterable[Report], rows: Iterable[Report], *names: str
) -> tuple[list[Report], Report]:
    """The rows of both runs, which the fields `names` tell apart. A skipped row replaces no result.

    A failure is evidence, even if the next run passes, so this also gives the section that keeps those.
    """
    key = itemgetter(*names)
    merged = {key(row): row for row in old_rows}
    failures = list(earlier.get("earlier_failures", []))
    for row in map(_without_infinities, rows):
        old = merged.get(key(row), row)
        if row["skipped"] and not old.get("skipped"):
            continue
        if old["failure"] and old["failure"] != row["failure"]:
            failures.append(old)
        merged[key(row)] = old | row
    return list(merged.values()), {"earlier_failures": failures} if failures else {}


def _device() -> dict[str, object] | None:
    try:
        gpu = machine.current_gpu()
    except machine.Unusable:
        return None
    return {"name": torch.cuda.get_device_name(), **gpu}


def _without_infinities(row: Report) -> Report:
    """JSON has neither them nor NaN."""
    finite: Report = json.loads(json.dumps(row), parse_constant=lambda name: None)
    return finite
