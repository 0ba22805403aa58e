"""`python -m hipattn bench`: checks and times each workload beside its peers."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch

import hipattn
from hipattn._cli import (
    calls,
    ceilings,
    chart,
    machine,
    reference,
    report,
    report_file,
    saving,
    status,
    supervisor,
    tasks,
    text,
    timing,
    workloads,
)
from hipattn._cli.implementations import LAST_RESORT, implementations_for, peer_settings

# A peer need only compute the same thing: its limit is this share of the largest element.
_PEER_ERROR = 0.05


def run(
    wanted: Sequence[str], json_path: Path | None, chart_path: Path | None, timeout: float | None, path: str
) -> int:
    if json_path and chart_path:
        saving.require_distinct(json_path, chart_path, "--json and --chart")
    gpu = machine.current_gpu()
    if chart_path:
        chart.require_drawable(chart_path, report_file.header(path))
    selected = workloads.select(wanted)
    names = [name for _, name, _ in selected]
    results: list[report.Result] = []
    best: ceilings.Ceilings | None = None

    def record(index: int, outcome: report.Result | ceilings.Ceilings | tasks.TaskFailure) -> None:
        nonlocal best
        if isinstance(outcome, ceilings.Ceilings):
            best = outcome
        elif index == len(selected):
            text.progress(index, index, f"there are no ceilings, as {outcome}")
        else:
            results.append(_result_of(*selected[index], outcome))
            text.progress(len(results), len(selected), f"{names[index]}: {results[-1].summary}")
            file.save_progress(names[len(results) :])

    file = report_file.ReportFile(
        json_path, lambda earlier: report.as_sections(earlier, results, best), names, path
    )
    heading = f"{torch.cuda.get_device_name()} ({gpu['target']}){text.path_suffix(path)}"
    print(f"{heading}, {machine.describe_versions()}\n", flush=True)
    steps: list[tasks.Task[report.Result | ceilings.Ceilings]] = [
        *(tasks.Task(partial(_measure, *row, path)) for row in selected),
        tasks.Task(_measure_ceilings),
    ]
    supervisor.run(steps, timeout, record)
    print(report.as_text(results, best))
    whole = file.save()
    if chart_path:
        chart.save(chart_path, whole)
    return status.of(
        failed=any(result.failure for result in results), skipped=any(result.skipped for result in results)
    )


def _result_of(
    group: str, name: str, workload: workloads.Workload, outcome: report.Result | tasks.TaskFailure
) -> report.Result:
    if isinstance(outcome, report.Result):
        return outcome
    return report.Result(name, group, workload.flops, workload.traffic, **outcome.as_fields())


def _measure_ceilings() -> ceilings.Ceilings:
    with timing.timing_stream() as flush:
        return ceilings.measure(flush)


def _measure(group: str, name: str, workload: workloads.Workload, path: str) -> report.Result:
    result = report.Result(name, group, workload.flops, workload.traffic)
    with timing.timing_stream() as flush, peer_settings(), calls.on_path(path):
        ours, peers = implementations_for(workload, torch.device("cuda"))
        _measure_ours(result, ours, flush)
        for peer_name, peer in peers.items():
            if peer_name == LAST_RESORT and result.peers:
                continue
            phase = tasks.Phase(f"the peer {peer_name}", is_optional=True)
            if failure := tasks.failure_of(phase):
                result.absent_peers[peer_name] = failure
                continue
            try:
                with tasks.in_phase(phase):
                    result.peers[peer_name] = _time_peer(peer, ours, flush)
            except Exception as error:
                if tasks.gpu_is_lost():
                    raise
                result.absent_peers[peer_name] = text.describe_error(error)
    return result


def _measure_ours(result: report.Result, call: calls.Call, flush: torch.Tensor) -> None:
    with tasks.in_phase(tasks.KERNELS):
        plan = hipattn.explain(call.run)
        result.path, result.kernel = plan.path, plan.kernel
        result.extra_bytes = max(machine.with_extra_memory(call.run)[1] - call.dropped_bytes, 0)
        replay = timing.Replay(call.run)
    accuracy = reference.accuracy(call, replay.outputs)
    result.error, result.limit = accuracy
    result.failure = accuracy.complaint
    with tasks.in_phase(tasks.KERNELS):
        result.microseconds = replay.median_microseconds(flush)


def _time_peer(peer: Callable[[], calls.Outputs], ours: calls.Call, flush: torch.Tensor) -> float:
    with warnings.catch_warnings():
        # A back end that refuses a call warns of each other back end too.
        warnings.simplefilter("ignore")
        replay = timing.Replay(peer)
    accuracy = ours.accuracy(
        replay.outputs, lambda expected: _PEER_ERROR * calls.largest_finite(expected.value)
    )
    if accuracy.complaint:
        raise ArithmeticError(accuracy.complaint)
    return replay.median_microseconds(flush)
