"""`python -m hipattn check`: runs the known faults, and prints a row for each case."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from hipattn._cli import calls, machine, reference, report_file, status, supervisor, text
from hipattn._cli.faults import FAULTS, Case
from hipattn._cli.report_file import Report, ReportFile
from hipattn._cli.tasks import Task, TaskFailure
from hipattn._cli.trial import GPU, Failure, Trial
from hipattn.testing import emulated_targets

# MFMA, the two generations of WMMA, and no matrix units.
DEFAULT_TARGETS = ("gfx942", "gfx1151", "gfx1201", "gfx1030")


class Job(NamedTuple):
    fault: str
    case_name: str
    target: str
    path: str = "auto"

    @property
    def case(self) -> Case:
        return next(case for case in FAULTS[self.fault] if case.name == self.case_name)

    @property
    def name(self) -> str:
        return f"{self.fault}: {self.case_name}"


@dataclass(frozen=True)
class Row:
    job: Job
    paths: list[str] = field(default_factory=list)
    accuracy: calls.Accuracy | None = None
    failure: str = ""
    skipped: str = ""
    """Why the kernels could not be judged."""
    note: str = ""

    @property
    def verdict(self) -> str:
        return "FAIL" if self.failure else "skipped" if self.skipped else "ok"


def run(
    faults: Sequence[str], targets: Sequence[str], json_path: Path | None, timeout: float | None, path: str
) -> int:
    start = time.monotonic()
    targets = _choose_targets(targets)
    target_names = {target: Trial(target, "").device["target"] for target in targets}
    jobs = jobs_for(faults or list(FAULTS), targets, path)
    labels = [f"{job.name} on {job.target}" for job in jobs]
    found: dict[int, Row] = {}

    def rows() -> list[Row]:
        return [found[index] for index in sorted(found)]

    def sections(earlier: Report) -> Report:
        return _sections(earlier, [_fields(row, target_names[row.job.target]) for row in rows()])

    def record(index: int, outcome: Row | TaskFailure) -> None:
        row = found[index] = _row_of(jobs[index], outcome)
        text.progress(
            len(found), len(jobs), f"{row.job.name} on {target_names[row.job.target]}: {row.verdict}"
        )
        file.save_progress([label for index, label in enumerate(labels) if index not in found])

    file = ReportFile(json_path, sections, labels, path)
    print(
        f"{machine.describe_versions()}{text.path_suffix(path)}\n{_describe_targets(targets)}\n", flush=True
    )
    supervisor.run(list(map(_task_of, jobs)), timeout, record)
    print(_table(rows(), target_names), end="\n\n")
    for row in rows():
        for remark in filter(None, (row.failure, row.skipped and f"skipped, as {row.skipped}", row.note)):
            print(f"{row.job.name} on {target_names[row.job.target]}: {remark}")
    verdicts = [row.verdict for row in rows()]
    passed, failed, skipped = map(verdicts.count, ("ok", "FAIL", "skipped"))
    counts = f"{passed} passed, {failed} failed" + (f", {skipped} skipped" if skipped else "")
    print(f"{counts}, in {time.monotonic() - start:.0f} s")
    file.save()
    return status.of(failed=failed > 0, skipped=skipped > 0)


def jobs_for(faults: Sequence[str], targets: Sequence[str], path: str = "auto") -> list[Job]:
    return [
        Job(fault, case.name, target, path)
        for fault in dict.fromkeys(faults)
        for case in FAULTS[fault]
        for target in targets
        if case.applies(Trial(target, case.name))
    ]


def run_job(job: Job) -> Row:
    """In this thread."""
    rows = []
    task = replace(_task_of(job), can_share=False)
    supervisor.run([task], None, lambda _, outcome: rows.append(_row_of(job, outcome)))
    return rows[0]


def _task_of(job: Job) -> Task[Row]:
    on_gpu = job.target == GPU
    return Task(partial(_try_case, job), on_gpu, can_share=not on_gpu and not job.case.traces)


def _try_case(job: Job) -> Row:
    trial = Trial(job.target, job.name, job.path)
    try:
        with calls.on_path(job.path):
            job.case.run(trial)
        failure = calls.worst(trial.accuracies).complaint if trial.accuracies else "nothing was judged"
    except Failure as error:
        failure = str(error)
    accuracy = calls.worst(trial.accuracies) if trial.accuracies else None
    note = "; ".join([*trial.notes, *reference.notes()])
    return Row(job, list(dict.fromkeys(trial.paths)), accuracy, failure, note=note)


def _row_of(job: Job, outcome: Row | TaskFailure) -> Row:
    if not isinstance(outcome, TaskFailure):
        return outcome
    return Row(job, failure=str(outcome)) if outcome.is_ours else Row(job, skipped=str(outcome))


def _choose_targets(wanted: Sequence[str]) -> list[str]:
    if not wanted:
        wanted = [GPU] if torch.cuda.is_available() else DEFAULT_TARGETS
    targets = [target for name in wanted for target in (emulated_targets() if name == "all" else [name])]
    if GPU in targets:
        try:
            machine.current_gpu()
        except machine.NoUsableGpu as error:
            raise machine.NoUsableGpu(f"{error}\nTo check on the emulator, pass --target all") from error
    if set(targets) != {GPU}:
        machine.require_emulator()
    return list(dict.fromkeys(targets))


def _describe_targets(targets: Sequence[str]) -> str:
    lines = [f"On the GPU, at full size: {torch.cuda.get_device_name()}"] if GPU in targets else []
    if emulated := [target for target in targets if target != GPU]:
        lines.append(f"On the emulator, at reduced length: {', '.join(emulated)}")
    return "\n".join(lines)


def _sections(earlier: Report, rows: Sequence[Report]) -> Report:
    cases, replaced = report_file.merged_rows(
        earlier.get("check", {"cases": []})["cases"],
        rows,
        lambda row: (row["case"], row["target"], row["emulated"]),
    )
    if not cases:
        return {}
    failed, skipped = (sum(1 for case in cases if case.get(key)) for key in ("failure", "skipped"))
    section = {"passed": len(cases) - failed - skipped, "failed": failed, "skipped": skipped, "cases": cases}
    return {"check": earlier.get("check", {}) | section} | report_file.with_failures(earlier, replaced)


def _fields(row: Row, target: str) -> Report:
    error, limit = row.accuracy or (None, None)
    return {
        "case": row.job.name,
        "target": target,
        "emulated": row.job.target != GPU,
        "paths": row.paths,
        "error": error,
        "limit": limit,
        "failure": row.failure,
        "skipped": row.skipped,
        "note": row.note,
    }


def _table(rows: Sequence[Row], target_names: dict[str, str]) -> str:
    cells = [["case", "target", "path", "error", "limit", "verdict"]]
    for row in rows:
        error, limit = (text.number(value, ".1e") for value in row.accuracy or (None, None))
        target = target_names[row.job.target]
        cells.append([row.job.name, target, ", ".join(row.paths) or "-", error, limit, row.verdict])
    return text.table(cells, right_aligned=(3, 4))
