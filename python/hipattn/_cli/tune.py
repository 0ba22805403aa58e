"""`python -m hipattn tune`: finds the fastest kernels on the GPU, and saves them for it."""

import time
from collections.abc import Sequence

import torch

from hipattn import _C
from hipattn._cli import machine, text, timing, tune_calls, tuning_file
from hipattn._cli.contest import Contest, Entrant


def run(kernels: Sequence[str]) -> int:
    start = time.monotonic()
    gpu = machine.current_gpu()
    place = torch.cuda.current_device()
    contests = [
        Contest(choice, place)
        for choice in tune_calls.choices_for(place)
        if not kernels or choice.kernel in kernels
    ]
    if not contests:
        print(f"There is nothing to tune: {gpu['target']} takes the scalar path, which has no candidates.")
        return 0
    tuning_file.require_writable()
    print(f"{torch.cuda.get_device_name()} ({gpu['target']}), {machine.describe_versions()}\n", flush=True)

    with timing.timing_stream() as flush:
        for done, contest in enumerate(contests, 1):
            contest.run(
                tune_calls.calls_for(contest.choice, gpu["compute_units"], torch.device("cuda")), flush
            )
            text.progress(done, len(contests), f"{contest.choice.name}: {_verdict(contest)}")
    print(_table(contests), "", *_remarks(contests), sep="\n")

    if all(contest.default.failure for contest in contests):
        print("Nothing was timed, so nothing is saved.")
        return 1
    earlier, problem = _C.read_tuning(place)
    winners = _save(contests, earlier or {}, place)
    print(
        f"{winners} of {len(contests)} choices leave the default. "
        f"Saved in {tuning_file.location()}, after {time.monotonic() - start:.0f} s"
    )
    # The file is sound now, so no later call would warn.
    if problem and (others := [name for name in tune_calls.KERNELS if kernels and name not in kernels]):
        print(
            "The earlier file was stale or damaged, so the other kernels keep their defaults. "
            f"To tune them: python -m hipattn tune {' '.join(others)}"
        )
    return int(any(each.failure for contest in contests for each in (contest.default, *contest.rivals)))


def _save(contests: Sequence[Contest], earlier: dict[str, str], place: int) -> int:
    """Choices that this run did not make stay as they were. Returns how many defaults lost."""
    for contest in contests:
        earlier.pop(contest.choice.name, None)
    won = {each.choice.name: each.winner.name for each in contests if each.winner is not each.default}
    tuning_file.save(place, earlier | won)
    return len(won)


def _verdict(contest: Contest) -> str:
    return "FAIL" if contest.default.failure else contest.winner.name


def _table(contests: Sequence[Contest]) -> str:
    names = list(dict.fromkeys(rival.name for contest in contests for rival in contest.rivals))
    rows = [["choice", "default us", *names, "chosen"]]
    for contest in contests:
        speeds = {rival.name: _speed(rival, contest.default) for rival in contest.rivals}
        default = "FAIL" if contest.default.failure else f"{contest.default.microseconds:.1f}"
        rows.append(
            [contest.choice.name, default, *(speeds.get(name, "") for name in names), contest.winner.name]
        )
    return text.table(rows, right_aligned=range(1, len(names) + 2))


def _speed(rival: Entrant, default: Entrant) -> str:
    if rival.failure:
        return "FAIL"
    if default.failure:
        return "-"
    return "n/a" if rival.not_applicable else f"{default.microseconds / rival.microseconds:.2f}"


def _remarks(contests: Sequence[Contest]) -> list[str]:
    remarks = ["A candidate's figure is its speed beside the default: above 1, it is faster."]
    for contest in contests:
        for entrant in (contest.default, *contest.rivals):
            if entrant.failure:
                remarks.append(f"{contest.choice.name}, {entrant.name} failed: {entrant.failure}")
            elif entrant.not_applicable and not contest.default.failure:
                remarks.append(
                    f"{contest.choice.name}, {entrant.name} is not applicable: {entrant.not_applicable}"
                )
    return remarks
