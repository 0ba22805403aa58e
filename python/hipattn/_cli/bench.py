"""`python -m hipattn bench`: checks and times each workload beside its peers."""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

import hipattn
from hipattn._cli import calls, ceilings, chart, machine, report, text, timing, workloads
from hipattn._cli.contenders import LAST_RESORT, contenders_for, peer_settings
from hipattn._cli.report_file import ReportFile, require_writable

# A peer need only compute the same thing: its limit is this share of the largest element.
_PEER_ERROR = 0.05


def run(wanted: Sequence[str], json_path: Path | None, chart_path: Path | None) -> int:
    gpu = machine.current_gpu()
    file = ReportFile(json_path)
    require_writable(chart_path)
    print(f"{torch.cuda.get_device_name()} ({gpu['target']}), {machine.describe_versions()}\n", flush=True)
    with timing.timing_stream() as flush, peer_settings():
        results = _measure_all(wanted, torch.device("cuda"), flush)
        best = ceilings.measure(flush)
    print(report.as_text(results, best))
    whole = file.write(report.as_sections(results, best))
    if chart_path:
        chart_path.write_text(chart.as_svg(whole), encoding="utf-8")
    return 1 if any(result.failure for result in results) else 0


def _measure_all(wanted: Sequence[str], device: torch.device, flush: torch.Tensor) -> list[report.Result]:
    selected = workloads.select(wanted)
    results = []
    for group, name, workload in selected:
        result = report.Result(name, group, workload.flops, workload.traffic)
        try:
            _measure(result, workload, device, flush)
        except Exception as error:
            result.failure = text.describe_error(error)
        results.append(result)
        text.progress(len(results), len(selected), f"{name}: {result.summary}")
    return results


def _measure(
    result: report.Result, workload: workloads.Workload, device: torch.device, flush: torch.Tensor
) -> None:
    ours, peers = contenders_for(workload, device)
    _measure_ours(result, ours, flush)
    for name, peer in peers.items():
        if name == LAST_RESORT and result.peers:
            continue
        try:
            result.peers[name] = _time_peer(peer, ours, flush)
        except Exception as error:
            result.absent_peers[name] = text.describe_error(error)


def _measure_ours(result: report.Result, call: calls.Call, flush: torch.Tensor) -> None:
    plan = hipattn.explain(call.run)
    result.path, result.kernel = plan.path, plan.kernel
    result.extra_bytes = max(machine.with_extra_memory(call.run)[1] - call.dropped_bytes, 0)
    replay = timing.Replay(call.run)
    accuracy = call.accuracy(replay.outputs)
    result.error, result.limit = accuracy
    result.failure = accuracy.complaint
    result.microseconds = replay.median_microseconds(flush)


def _time_peer(peer: Callable[[], calls.Outputs], ours: calls.Call, flush: torch.Tensor) -> float:
    with warnings.catch_warnings():
        # A back end that refuses a call warns of each other back end too.
        warnings.simplefilter("ignore")
        peer()  # Tuning and set-up can't be captured.
        replay = timing.Replay(peer)
    accuracy = ours.accuracy(
        replay.outputs, lambda expected: _PEER_ERROR * calls.largest_finite(expected.value)
    )
    if accuracy.complaint:
        raise ArithmeticError(accuracy.complaint)
    return replay.median_microseconds(flush)
