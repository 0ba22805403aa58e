"""Runs the model on a main loop, and says where the cycles went."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ..targets import SIMDS
from .compute_unit import ComputeUnit, Stall
from .instructions import Kind
from .paths import LoopPath
from .timings import Timings

_WARM_UP_ITERATIONS = 3


@dataclass(frozen=True)
class Estimate:
    paths: Sequence[LoopPath]
    cycles: float  # in which every resident wavefront goes round once
    use: dict[str, float]  # the share of those for which each kind of pipe is busy
    stalls: dict[Stall, float]  # and for which the matrix pipes idle

    @property
    def matrix_use(self) -> float:
        return self.use["matrix"]

    def stall_profile(self) -> str:
        by_cause: defaultdict[str, float] = defaultdict(float)
        for stall, share in self.stalls.items():
            by_cause[stall.cause] += share
        causes = sorted(by_cause.items(), key=lambda entry: -entry[1])
        instructions = {each.address: each for path in self.paths for each in path}
        places = [(stall, share) for stall, share in self.stalls.items() if stall.address in instructions]
        return "\n".join(
            [
                *dict.fromkeys(map(_describe, self.paths)),
                f"modelled cycles for an iteration of all waves: {self.cycles:.0f}",
                "busy: " + ", ".join(f"{pipe} {share:.1%}" for pipe, share in self.use.items()),
                "matrix pipes idle for: " + ", ".join(f"{why} {n:.1%}" for why, n in causes),
                *(f"  {n:5.1%} {stall.cause} at {instructions[stall.address]}" for stall, n in places[:5]),
            ]
        )


def _describe(path: LoopPath) -> str:
    kinds = Counter(instruction.kind.name.lower() for instruction in path)
    counts = ", ".join(f"{count} {kind}" for kind, count in kinds.most_common())
    taken = " ".join(f"{each.address:x}" for each in path if each.target is not None)
    return f"loop at {path[0].address:x}: {counts}; branches taken at {taken}"


def estimate(
    timings: Timings,
    paths: Sequence[LoopPath],
    waves: int,
    workgroups: int,
    lag: int = 0,
    iterations: int = 12,
) -> Estimate:
    """`paths` has one path, or one for each half of the wavefronts. The later half lags by `lag` barriers."""
    timed = [[each for each in path if each.kind is not Kind.HINT] for path in paths]
    of_each_wave = [timed[len(timed) * index // waves] for index in range(waves)]
    unit = ComputeUnit(timings, of_each_wave, workgroups, lag)
    unit.run(_WARM_UP_ITERATIONS)
    cycles = unit.run(iterations)
    flop_of_all_waves = workgroups * sum(each.flop for path in of_each_wave for each in path)
    idle = sorted(unit.matrix_idle_cycles.items(), key=lambda entry: -entry[1])
    return Estimate(
        paths,
        cycles * flop_of_all_waves / unit.flop,
        {
            name: sum(each.busy_cycles for each in pipes) / len(pipes) / cycles
            for name, pipes in unit.pipes.items()
        },
        {stall: idle_cycles / SIMDS / cycles for stall, idle_cycles in idle},
    )
