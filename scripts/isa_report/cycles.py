"""Runs the cycle model on the passes that have a budget."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from .cycle_budgets import CYCLE_BUDGETS, CycleBudget, Loop, Roles
from .cycle_model.estimate import Estimate, estimate
from .cycle_model.instructions import decode
from .cycle_model.paths import has_exponentials, loop_path, matrix_loops
from .cycle_model.timings import TIMINGS
from .kernels import Kernel


@dataclass(frozen=True)
class ModelledPass:
    target: str
    budget: CycleBudget
    estimates: dict[str, Estimate]  # for the kernel of each of its loops

    @property
    def percent(self) -> float:
        """The share of its loops' cycles that the products it needs fill."""
        cycles = sum(loop.products / self.estimates[loop.kernel].matrix_use for loop in self.budget.loops)
        return 100 * self.budget.needed_products / cycles

    @property
    def least_percent(self) -> int:
        return self.budget.least_percent[self.target]

    @property
    def fault(self) -> str:
        """Empty if it is within its budget."""
        if self.percent >= self.least_percent:
            return ""
        use = f"a modelled matrix use of {self.percent:.1f}%"
        return f"{self.budget.name} has {use}, but must reach {self.least_percent}%"

    def __str__(self) -> str:
        return f"{self.budget.name}: modelled matrix use {self.percent:.1f}%, budget {self.least_percent}%"


def model_passes(kernels: Sequence[Kernel], target: str) -> Iterator[ModelledPass]:
    """Those whose kernels are all given. Raises ValueError for a loop that the model can't replay."""
    by_name = {kernel.name: kernel for kernel in kernels}
    for budget in CYCLE_BUDGETS:
        if target in budget.least_percent and all(loop.kernel in by_name for loop in budget.loops):
            estimates = {loop.kernel: _estimate(by_name[loop.kernel], loop) for loop in budget.loops}
            yield ModelledPass(target, budget, estimates)


def _estimate(kernel: Kernel, loop: Loop) -> Estimate:
    timings = TIMINGS[kernel.target]
    code = decode(kernel.disassembly, timings)
    roles = [list(paths) for _, paths in groupby(matrix_loops(code), has_exponentials)]
    wanted = 2 if loop.roles is Roles.PAIRED else 1
    paths = [max(forms, key=len) if loop.is_longest else forms[0] for forms in roles[:wanted]]
    if len(paths) < wanted:
        raise ValueError(f"{kernel.name} has too few loops with a matrix instruction")
    if loop.roles is Roles.HALF_LOAD:
        paths.append(loop_path(code, paths[0][0].address, has_idle_lanes=True))
    return estimate(timings, paths, kernel.waves_per_workgroup, kernel.resident_workgroups)
