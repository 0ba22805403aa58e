"""`python -m hipattn tune`: finds the fastest kernels on the GPU, and saves them for it."""

import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import torch

from hipattn import _tuning
from hipattn._cli import machine, saving, status, supervisor, tasks, text, timing, tune_calls, tuning_file
from hipattn._cli.autotuner import Candidate, Comparison


def run(kernels: Sequence[str], timeout: float | None) -> int:
    start = time.monotonic()
    gpu = machine.current_gpu()
    gpu_index = torch.cuda.current_device()
    comparisons = [
        Comparison(choice, gpu_index)
        for choice in tune_calls.choices_for(gpu_index)
        if not kernels or choice.kernel in kernels
    ]
    if not comparisons:
        print(f"There is nothing to tune: {gpu['target']} takes the scalar path, which has no candidates.")
        return 0
    tuning_file.require_writable(gpu_index)
    problem = _tuning.read(gpu_index).problem
    print(f"{torch.cuda.get_device_name()} ({gpu['target']}), {machine.describe_versions()}\n", flush=True)

    def record(index: int, outcome: Comparison | tasks.TaskFailure) -> None:
        if isinstance(outcome, Comparison):
            comparisons[index] = outcome
        elif outcome.is_ours:
            comparisons[index].default.failure = str(outcome)
        else:
            comparisons[index].skipped = str(outcome)
        comparison = comparisons[index]
        text.progress(index + 1, len(comparisons), f"{comparison.choice.name}: {_verdict(comparison)}")
        with suppress(OSError, saving.Refused):  # If it lasts, the save below raises it, after the table.
            _save([comparison], gpu_index)

    steps = [
        tasks.Task(partial(_compare, each.choice, gpu_index, gpu["compute_units"])) for each in comparisons
    ]
    supervisor.run(steps, timeout, record)
    print(_table(comparisons), "", *_remarks(comparisons), sep="\n")

    if any(comparison.is_decided for comparison in comparisons):
        _save(comparisons, gpu_index)
        winners = sum(1 for comparison in comparisons if comparison.winner is not comparison.default)
        print(
            f"{winners} of {len(comparisons)} choices leave the default. "
            f"Saved in {_tuning.location()}, after {time.monotonic() - start:.0f} s"
        )
        # The device has a sound line now, so no later call would warn.
        if problem and (others := [name for name in tune_calls.KERNELS if kernels and name not in kernels]):
            print(
                "The earlier file was stale or damaged, so the other kernels keep their defaults. "
                f"To tune them: python -m hipattn tune {' '.join(others)}"
            )
    else:
        print("Nothing was timed, so nothing is saved.")
    return status.of(
        failed=any(
            each.failure for comparison in comparisons for each in (comparison.default, *comparison.variants)
        ),
        skipped=any(comparison.skipped for comparison in comparisons),
    )


def _compare(choice: tune_calls.Choice, gpu_index: int, compute_units: int) -> Comparison:
    comparison = Comparison(choice, gpu_index)
    with timing.timing_stream() as flush:
        comparison.run(tune_calls.calls_for(choice, compute_units, torch.device("cuda")), flush)
    return comparison


def _save(comparisons: Sequence[Comparison], gpu_index: int) -> None:
    """Choices that this run did not decide stay as they were."""
    if decided := [comparison for comparison in comparisons if comparison.is_decided]:
        won = {each.choice.name: each.winner.name for each in decided if each.winner is not each.default}
        tuning_file.save(gpu_index, won, replacing=[comparison.choice.name for comparison in decided])


def _verdict(comparison: Comparison) -> str:
    return (
        "FAIL" if comparison.default.failure else "skipped" if comparison.skipped else comparison.winner.name
    )


def _table(comparisons: Sequence[Comparison]) -> str:
    names = list(dict.fromkeys(variant.name for comparison in comparisons for variant in comparison.variants))
    rows = [["choice", "default us", *names, "chosen"]]
    for comparison in comparisons:
        speeds = {variant.name: _speed(variant, comparison) for variant in comparison.variants}
        default = f"{comparison.default.microseconds:.1f}" if comparison.is_decided else _verdict(comparison)
        chosen = comparison.winner.name if comparison.is_decided else "-"
        rows.append([comparison.choice.name, default, *(speeds.get(name, "") for name in names), chosen])
    return text.table(rows, right_aligned=range(1, len(names) + 2))


def _speed(variant: Candidate, comparison: Comparison) -> str:
    if variant.failure:
        return "FAIL"
    if not comparison.is_decided:
        return "-"
    return (
        "n/a" if variant.not_applicable else f"{comparison.default.microseconds / variant.microseconds:.2f}"
    )


def _remarks(comparisons: Sequence[Comparison]) -> list[str]:
    remarks = ["A candidate's figure is its speed beside the default: above 1, it is faster."]
    for comparison in comparisons:
        if comparison.skipped:
            remarks.append(f"{comparison.choice.name}: skipped, as {comparison.skipped}")
        for candidate in (comparison.default, *comparison.variants):
            name = f"{comparison.choice.name}, {candidate.name}"
            if candidate.failure:
                remarks.append(f"{name} failed: {candidate.failure}")
            elif candidate.not_applicable and comparison.is_decided:
                remarks.append(f"{name} is not applicable: {candidate.not_applicable}")
    return remarks
