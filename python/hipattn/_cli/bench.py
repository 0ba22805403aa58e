"""`python -m hipattn bench`: checks and times each workload beside its peers."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

import hipattn
from hipattn._cli import (
    calls,
    ceilings,
    chart,
    machine,
    packages,
    reference,
    report,
    report_file,
    saving,
    status,
    supervisor,
    tasks,
    text,
    timing,
    verdict,
    workloads,
)
from hipattn._cli.implementations import LAST_RESORT, SLOW_TO_COMPILE, implementations_for, peer_settings

# A peer need only compute the same thing: its limit is this share of the largest element.
_PEER_ERROR = 0.05
_TELLING_SOFTCAP = 0.5


def run(
    selected: Sequence[workloads.Row],
    chosen_peers: Sequence[str] | None,
    json_path: Path | None,
    chart_path: Path | None,
    timeout: float | None,
    path: str,
) -> int:
    if json_path and chart_path:
        saving.require_distinct(json_path, chart_path, "--json and --chart")
    gpu = machine.current_gpu()
    if chart_path:
        chart.require_drawable(chart_path, report_file.header(path))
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
        *(tasks.Task(partial(_measure, *row, chosen_peers, path)) for row in selected),
        tasks.Task(_measure_ceilings),
    ]
    supervisor.run(steps, timeout, record)
    print(f"{report.as_text(results, best)}\n\n{verdict.in_words(results)}")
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


def _measure(
    group: str, name: str, workload: workloads.Workload, chosen_peers: Sequence[str] | None, path: str
) -> report.Result:
    result = report.Result(name, group, workload.flops, workload.traffic)
    with timing.timing_stream() as flush, peer_settings(), calls.on_path(path):
        ours, peers = implementations_for(workload, torch.device("cuda"))
        _measure_ours(result, ours, flush)
        if (
            isinstance(workload, workloads.Attention | workloads.Sparse)
            and workload.plain != workload
            and not result.failure
        ):
            _measure_plain(result, workload.plain, flush)
        for peer_name, peer in peers.items():
            if not _is_wanted(peer_name, chosen_peers, result):
                continue
            phase = tasks.Phase(f"the peer {peer_name}", is_optional=True)
            if failure := tasks.failure_of(phase):
                result.absent_peers[peer_name] = failure
                continue
            try:
                with tasks.in_phase(phase):
                    result.peers[peer_name] = _time_peer(peer_name, peer, workload, ours, flush)
            except Exception as error:
                if tasks.gpu_is_lost():
                    raise
                result.absent_peers[peer_name] = text.describe_error(error)
    return result


def _is_wanted(peer: str, chosen: Sequence[str] | None, result: report.Result) -> bool:
    if chosen is not None:
        return peer in chosen
    if peer in packages.MODULES:
        return packages.is_installed(peer)
    if peer == SLOW_TO_COMPILE:
        return result.group in workloads.ON_REQUEST
    return peer != LAST_RESORT or not result.peers


def _measure_ours(result: report.Result, call: calls.Call, flush: torch.Tensor) -> None:
    with tasks.in_phase(tasks.KERNELS):
        plan = hipattn.explain(call.run)
        result.path, result.kernel = plan.path, plan.kernel
        result.extra_bytes = max(machine.with_extra_memory(call.run)[1] - call.dropped_bytes, 0)
        replay = timing.Replay(call.run)
        outputs = call.repeatable(replay.outputs)
    accuracy = reference.accuracy(call, outputs)
    result.error, result.limit = accuracy
    result.failure = accuracy.complaint
    with tasks.in_phase(tasks.KERNELS):
        result.microseconds = replay.median_microseconds(flush)


def _measure_plain(result: report.Result, shape: workloads.Workload, flush: torch.Tensor) -> None:
    plain = replace(result)
    _measure_ours(plain, implementations_for(shape, torch.device("cuda")).ours, flush)
    if plain.failure:
        left_out = "backward pass" if isinstance(shape, workloads.Sparse) else "options"
        result.failure = f"without its {left_out}, {plain.failure}"
    else:
        result.plain_microseconds = plain.microseconds


def _time_peer(
    name: str,
    peer: Callable[[], calls.Outputs],
    workload: workloads.Workload,
    ours: calls.Call,
    flush: torch.Tensor,
) -> float:
    with warnings.catch_warnings():
        # A back end that refuses a call warns of each other back end too.
        warnings.simplefilter("ignore")
        replay = timing.Replay(peer)
        outputs = replay.outputs
        if isinstance(workload, workloads.Attention) and workload.dropout and not calls.has_nan(outputs):
            # Nothing predicts which weights a peer drops, so it is judged on the same call with none dropped.
            ours, peers = implementations_for(replace(workload, dropout=0.0), torch.device("cuda"))
            outputs = peers[name]()
        _require_near(ours, outputs)
        if isinstance(workload, workloads.Attention) and workload.softcap and name in packages.MODULES:
            # Some builds take a softcap and ignore it, which only a small one shows.
            capped = replace(workload, softcap=_TELLING_SOFTCAP, dropout=0.0)
            ours, peers = implementations_for(capped, torch.device("cuda"))
            _require_near(ours, peers[name](), f"with a softcap of {_TELLING_SOFTCAP}, ")
    return replay.median_microseconds(flush)


def _require_near(ours: calls.Call, outputs: calls.Outputs, context: str = "") -> None:
    accuracy = ours.accuracy(outputs, lambda expected: _PEER_ERROR * calls.largest_finite(expected.value))
    if accuracy.complaint:
        raise ArithmeticError(context + accuracy.complaint)
