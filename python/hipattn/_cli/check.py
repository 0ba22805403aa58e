"""`python -m hipattn check`: runs the known faults, and prints a row for each case."""

import itertools
import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch

from hipattn._cli import calls, machine, text
from hipattn._cli.faults import FAULTS, Case
from hipattn._cli.report_file import ReportFile
from hipattn._cli.trial import GPU, Failure, Trial
from hipattn.testing import emulated_targets

# MFMA, the two generations of WMMA, and no matrix units.
DEFAULT_TARGETS = ("gfx942", "gfx1151", "gfx1201", "gfx1030")
_MOST_THREADS = 8


@dataclass(frozen=True)
class Job:
    fault: str
    case: Case
    target: str

    @property
    def name(self) -> str:
        return f"{self.fault}: {self.case.name}"


@dataclass(frozen=True)
class Row:
    job: Job
    target: str
    paths: list[str]
    accuracy: calls.Accuracy | None
    failure: str
    note: str

    @property
    def verdict(self) -> str:
        return "FAIL" if self.failure else "ok"


def run(faults: Sequence[str], targets: Sequence[str], json_path: Path | None) -> int:
    start = time.monotonic()
    targets = _choose_targets(targets)
    file = ReportFile(json_path)
    print(f"{machine.describe_versions()}\n{_describe_targets(targets)}\n", flush=True)
    rows = _run_jobs(jobs_for(faults or list(FAULTS), targets))
    print(_table(rows), end="\n\n")
    for row in rows:
        for remark in filter(None, (row.failure, row.note)):
            print(f"{row.job.name} on {row.target}: {remark}")
    failed = sum(1 for row in rows if row.failure)
    print(f"{len(rows) - failed} passed, {failed} failed, in {time.monotonic() - start:.0f} s")
    file.write({"check": {"passed": len(rows) - failed, "failed": failed, "cases": list(map(_fields, rows))}})
    return 1 if failed else 0


def jobs_for(faults: Sequence[str], targets: Sequence[str]) -> list[Job]:
    return [
        Job(fault, case, target)
        for fault in dict.fromkeys(faults)
        for case in FAULTS[fault]
        for target in targets
        if case.applies(Trial(target, case.name))
    ]


def run_job(job: Job) -> Row:
    trial = None
    try:
        trial = Trial(job.target, job.name)
        job.case.run(trial)
        failure = calls.worst(trial.accuracies).complaint if trial.accuracies else "nothing was judged"
    except Failure as error:
        failure = str(error)
    except Exception as error:
        failure = text.describe_error(error)
    if trial is None:
        return Row(job, job.target, [], None, failure, "")
    accuracy = calls.worst(trial.accuracies) if trial.accuracies else None
    return Row(job, trial.device["target"], list(dict.fromkeys(trial.paths)), accuracy, failure, trial.note)


def _choose_targets(wanted: Sequence[str]) -> list[str]:
    if not wanted:
        wanted = [GPU] if torch.cuda.is_available() else DEFAULT_TARGETS
    targets = [target for name in wanted for target in (emulated_targets() if name == "all" else [name])]
    if GPU in targets:
        try:
            machine.current_gpu()
        except machine.NoUsableGpu as error:
            raise machine.NoUsableGpu(f"{error}\nTo check on the emulator, pass --target all") from error
    return list(dict.fromkeys(targets))


def _describe_targets(targets: Sequence[str]) -> str:
    lines = [f"On the GPU, at full size: {torch.cuda.get_device_name()}"] if GPU in targets else []
    if emulated := [target for target in targets if target != GPU]:
        lines.append(f"On the emulator, at reduced length: {', '.join(emulated)}")
    return "\n".join(lines)


def _run_jobs(jobs: Sequence[Job]) -> list[Row]:
    """Emulated cases spend their time waiting for the compiler, so most run in a pool beside this thread."""
    finished = itertools.count(1)

    def run_and_report(job: Job) -> Row:
        row = run_job(job)
        text.progress(next(finished), len(jobs), f"{job.name} on {row.target}: {row.verdict}")
        return row

    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS))
    try:
        pooled = {
            job: pool.submit(run_and_report, job) for job in jobs if job.target != GPU and not job.case.traces
        }
        own = {job: run_and_report(job) for job in jobs if job not in pooled}
        return [own[job] if job in own else pooled[job].result() for job in jobs]
    finally:
        pool.shutdown(cancel_futures=True)


def _fields(row: Row) -> dict[str, object]:
    error, limit = row.accuracy or (None, None)
    return {
        "case": row.job.name,
        "target": row.target,
        "emulated": row.job.target != GPU,
        "paths": row.paths,
        "error": error,
        "limit": limit,
        "failure": row.failure,
        "note": row.note,
    }


def _table(rows: Sequence[Row]) -> str:
    cells = [["case", "target", "path", "error", "limit", "verdict"]]
    for row in rows:
        error, limit = (text.number(value, ".1e") for value in row.accuracy or (None, None))
        cells.append([row.job.name, row.target, ", ".join(row.paths) or "-", error, limit, row.verdict])
    return text.table(cells, right_aligned=(3, 4))
