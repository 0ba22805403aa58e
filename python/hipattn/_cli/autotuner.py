"""Checks and times the candidates of one choice, and names the winner."""

import statistics
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

import hipattn
from hipattn import _C
from hipattn._cli import calls, reference, tasks, timing
from hipattn._cli.tune_calls import Choice

# Candidates take turns, so that a clock that rises or falls favours none.
_ROUNDS = 3
_TURN_MICROSECONDS = 10_000
_LEAST_GAIN = 1.03  # in every round, over all the calls
_MOST_LOSS = 0.98  # on any one call
_SAME_KERNELS = "these calls would run the same kernels as the default"


@dataclass
class Candidate:
    name: str
    times: list[list[float]] = field(default_factory=list)
    """In microseconds, for each call and each round."""
    failure: str = ""
    not_applicable: str = ""
    """Why it is no different from the default, for as long as no call has shown a difference."""

    @property
    def microseconds(self) -> float:
        return statistics.geometric_mean(map(statistics.median, self.times))

    def clearly_beats(self, other: "Candidate") -> bool:
        speeds = [
            [theirs / ours for ours, theirs in zip(*pair, strict=True)]
            for pair in zip(self.times, other.times, strict=True)
        ]
        return (
            min(map(statistics.geometric_mean, zip(*speeds, strict=True))) >= _LEAST_GAIN
            and min(map(statistics.median, speeds)) >= _MOST_LOSS
        )


class Comparison:
    def __init__(self, choice: Choice, gpu_index: int | None) -> None:
        self.choice = choice
        self.skipped = ""
        """Why nothing was timed, through no fault of the kernels."""
        self._gpu_index = gpu_index
        self.default = Candidate(choice.candidates[0])
        self.variants = [Candidate(name, not_applicable=_SAME_KERNELS) for name in choice.candidates[1:]]

    @property
    def is_decided(self) -> bool:
        return not self.default.failure and not self.skipped

    @property
    def timed_variants(self) -> list[Candidate]:
        if not self.is_decided:
            return []
        return [variant for variant in self.variants if not variant.failure and not variant.not_applicable]

    @property
    def winner(self) -> Candidate:
        faster = [variant for variant in self.timed_variants if variant.clearly_beats(self.default)]
        return min(faster, key=lambda variant: variant.microseconds, default=self.default)

    def run(self, all_calls: Iterable[calls.Call], flush: torch.Tensor) -> None:
        """A candidate that raised or faulted in an earlier attempt is left out."""
        for candidate in (self.default, *self.variants):
            candidate.failure = tasks.failure_of(_running(candidate))
        for call in all_calls:
            if not self.default.failure:
                self._compare_on(call, flush)

    def _compare_on(self, call: calls.Call, flush: torch.Tensor) -> None:
        with self._using(self.default):
            default_kernels = _kernels_of(hipattn.explain(call.run))
        replays: list[tuple[Candidate, timing.Replay]] = []
        untimed = []
        for candidate in (self.default, *self.variants):
            if candidate.failure or self.default.failure:
                continue
            with self._using(candidate):
                plan = hipattn.explain(call.run)
                if candidate is not self.default and _kernels_of(plan) == default_kernels:
                    if candidate.not_applicable:
                        candidate.not_applicable = plan.passed_over.get(candidate.name, _SAME_KERNELS)
                    untimed.append(candidate)
                    continue
                candidate.not_applicable = ""
                replay = timing.Replay(call.run)
            candidate.failure = reference.accuracy(call, replay.outputs).complaint
            if not candidate.failure:
                candidate.times.append([])
                replays.append((candidate, replay))

        for _ in range(_ROUNDS):
            for candidate, replay in replays:
                with tasks.in_phase(_running(candidate)):
                    candidate.times[-1].append(replay.median_microseconds(flush, _TURN_MICROSECONDS))
            replays.reverse()
        for candidate in untimed:
            candidate.times.append(self.default.times[-1])

    @contextmanager
    def _using(self, candidate: Candidate) -> Iterator[None]:
        _C.set_trial(self._gpu_index, {self.choice.name: candidate.name})
        try:
            # A backward pass would otherwise run in another thread, which has no trial.
            with tasks.in_phase(_running(candidate)), torch.autograd.set_multithreading_enabled(False):
                yield
        finally:
            _C.set_trial(self._gpu_index, None)


def _running(candidate: Candidate) -> tasks.Phase:
    return tasks.Phase(f"the candidate {candidate.name}", is_ours=True, is_optional=True)


def _kernels_of(plan: hipattn.Explanation) -> list[str]:
    return [launch.kernel for each in (plan, *plan.later_calls) for launch in each.launches]
