"""`python -m hipattn check`: runs the known faults, and prints a row for each case."""

import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from hipattn._cli import calls, machine, reference, report_file, status, supervisor, text
from hipattn._cli.faults import FAULTS, Case
from hipattn._cli.report_file import Report, ReportFile
from hipattn._cli.tasks import Task, TaskFailure
from hipattn._cli.trial import GPU, Failure, Trial
from hipattn.testing import emulated_targets

# MFMA, the two generations of WMMA, and no matrix units.
DEFAULT_TARGETS = ("gfx942", "gfx1151", "gfx1201", "gfx1030")

Findings = dict[str, Any]  # some of a Row's fields


@dataclass(frozen=True)
class Row:
    """Its fields are those of a case in the JSON report."""

    case: str
    target: str
    emulated: bool
    paths: list[str] = field(default_factory=list)
    error: float | None = None
    limit: float | None = None
    failure: str = ""
    skipped: str = ""
    """Why the kernels could not be judged."""
    note: str = ""

    @property
    def verdict(self) -> str:
        return "FAIL" if self.failure else "skipped" if self.skipped else "ok"


class Job(NamedTuple):
    fault: str
    case_name: str
    target: str
    device_target: str
    """Such as "gfx942", also where `target` is the GPU."""
    path: str

    @property
    def case(self) -> Case:
        return next(case for case in FAULTS[self.fault] if case.name == self.case_name)

    @property
    def name(self) -> str:
        return f"{self.fault}: {self.case_name}"

    def row(self, outcome: Findings | TaskFailure) -> Row:
        findings = outcome.as_fields() if isinstance(outcome, TaskFailure) else outcome
        return Row(self.name, self.device_target, self.target != GPU, **findings)


def run(
    faults: Sequence[str], targets: Sequence[str], json_path: Path | None, timeout: float | None, path: str
) -> int:
    start = time.monotonic()
    targets = _choose_targets(targets)
    jobs = jobs_for(faults or list(FAULTS), targets, path)
    labels = [f"{job.name} on {job.target}" for job in jobs]
    found: dict[int, Row] = {}

    def rows() -> list[Row]:
        return [found[index] for index in sorted(found)]

    def record(index: int, outcome: Findings | TaskFailure) -> None:
        row = found[index] = jobs[index].row(outcome)
        text.progress(len(found), len(jobs), f"{row.case} on {row.target}: {row.verdict}")
        file.save_progress([label for index, label in enumerate(labels) if index not in found])

    file = ReportFile(json_path, lambda earlier: _sections(earlier, rows()), labels, path)
    print(
        f"{machine.describe_versions()}{text.path_suffix(path)}\n{_describe_targets(targets)}\n", flush=True
    )
    supervisor.run(list(map(_task_of, jobs)), timeout, record)
    print(_table(rows()), end="\n\n")
    for row in rows():
        for remark in filter(None, (row.failure, row.skipped and f"skipped, as {row.skipped}", row.note)):
            print(f"{row.case} on {row.target}: {remark}")
    verdicts = [row.verdict for row in rows()]
    passed, failed, skipped = map(verdicts.count, ("ok", "FAIL", "skipped"))
    counts = f"{passed} passed, {failed} failed" + (f", {skipped} skipped" if skipped else "")
    print(f"{counts}, in {time.monotonic() - start:.0f} s")
    file.save()
    return status.of(failed=failed > 0, skipped=skipped > 0)


def jobs_for(faults: Sequence[str], targets: Sequence[str], path: str = "auto") -> list[Job]:
    return [
        Job(fault, case.name, target, trial.device["target"], path)
        for fault in dict.fromkeys(faults)
        for case in FAULTS[fault]
        for target in targets
        if case.applies(trial := Trial(target, case.name))
    ]


def run_job(job: Job) -> Row:
    """In this thread."""
    rows = []
    task = replace(_task_of(job), can_share=False)
    supervisor.run([task], None, lambda _, outcome: rows.append(job.row(outcome)))
    return rows[0]


def _task_of(job: Job) -> Task[Findings]:
    on_gpu = job.target == GPU
    return Task(partial(_try_case, job), on_gpu, can_share=not on_gpu and not job.case.traces)


def _try_case(job: Job) -> Findings:
    trial = Trial(job.target, job.name, job.path)
    try:
        with calls.on_path(job.path):
            job.case.run(trial)
        failure = calls.worst(trial.accuracies).complaint if trial.accuracies else "nothing was judged"
    except Failure as error:
        failure = str(error)
    accuracy = calls.worst(trial.accuracies)._asdict() if trial.accuracies else {}
    note = "; ".join([*trial.notes, *reference.notes()])
    return accuracy | {"paths": list(dict.fromkeys(trial.paths)), "failure": failure, "note": note}


def _choose_targets(wanted: Sequence[str]) -> list[str]:
    if not wanted:
        wanted = [GPU] if torch.cuda.is_available() else DEFAULT_TARGETS
    targets = [target for name in wanted for target in (emulated_targets() if name == "all" else [name])]
    if GPU in targets:
        try:
            machine.current_gpu()
        except machine.Unusable as error:
            raise machine.Unusable(f"{error}\nTo check on the emulator, pass --target all") from error
    if set(targets) != {GPU}:
        machine.require_emulator()
    return list(dict.fromkeys(targets))


def _describe_targets(targets: Sequence[str]) -> str:
    lines = [f"On the GPU, at full size: {torch.cuda.get_device_name()}"] if GPU in targets else []
    if emulated := [target for target in targets if target != GPU]:
        lines.append(f"On the emulator, at reduced length: {', '.join(emulated)}")
    return "\n".join(lines)


def _sections(earlier: Report, rows: Sequence[Row]) -> Report:
    old = earlier.get("check", {"cases": []})["cases"]
    cases, failures = report_file.merged_rows(earlier, old, map(asdict, rows), "case", "target", "emulated")
    if not cases:
        return {}
    failed, skipped = (sum(1 for case in cases if case.get(key)) for key in ("failure", "skipped"))
    counts = {"passed": len(cases) - failed - skipped, "failed": failed, "skipped": skipped}
    return {"check": earlier.get("check", {}) | counts | {"cases": cases}} | failures


def _table(rows: Sequence[Row]) -> str:
    cells = [["case", "target", "path", "error", "limit", "verdict"]]
    for row in rows:
        error, limit = text.number(row.error, ".1e"), text.number(row.limit, ".1e")
        cells.append([row.case, row.target, ", ".join(row.paths) or "-", error, limit, row.verdict])
    return text.table(cells, right_aligned=(3, 4))
