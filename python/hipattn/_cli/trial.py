"""One run of a case of `check`, on the GPU or an emulated target."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TypeVar

import torch
from torch import Tensor

import hipattn
from hipattn import _C
from hipattn._cli import calls, machine, reference, tasks
from hipattn._testing import gpu_guard_pages, guard_pages

GPU = "gpu"

T = TypeVar("T")
Relocate = Callable[[Tensor], Tensor]
"""It may move an operand to other memory."""


def unmoved(tensor: Tensor) -> Tensor:
    return tensor


class Failure(Exception):
    """A fault that is not a matter of accuracy."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise Failure(message)


class Trial:
    """What a case runs on, and the record of what it has found."""

    def __init__(self, target: str, case_name: str, requested_path: str = "auto") -> None:
        self._target = target
        self.requested_path = requested_path
        self.on_gpu = target == GPU
        # Data differs between cases, so that none can pass on what another left in memory.
        self.randn = calls.Random(
            torch.device("cuda" if self.on_gpu else "cpu"), zlib.crc32(case_name.encode())
        )
        self.paths: list[str] = []
        self.accuracies: list[calls.Accuracy] = []
        self.notes: list[str] = []
        with self._on_target():
            self.device = _C.emulated_device() or machine.current_gpu()

    def has_matrix_units(self, dtype: torch.dtype) -> bool:
        family = self.device["family"]
        return family.startswith("cdna") if dtype == torch.float32 else not family.startswith("scalar")

    def sized(self, full: T, reduced: T) -> T:
        return full if self.on_gpu else reduced

    @contextmanager
    def kernels(self) -> Iterator[None]:
        """hipattn answers for what fails in here, and for any `Failure`."""
        with tasks.in_phase(tasks.KERNELS), self._on_target():
            yield

    def _on_target(self) -> AbstractContextManager[None]:
        return nullcontext() if self.on_gpu else hipattn.testing.emulate(self._target)

    def guarded(self, tensor: Tensor) -> Tensor:
        """A copy that ends at an unmapped page. Raises OSError where there is no way to make one."""
        return gpu_guard_pages.guarded(tensor) if self.on_gpu else guard_pages.guarded(tensor)

    def explain(self, call: calls.Call) -> hipattn.Explanation:
        with self.kernels():
            return hipattn.explain(call.run)

    def judge(self, call: calls.Call) -> calls.Outputs:
        """Runs the call, and records its path and accuracy. On the GPU, a hidden copy is a failure."""
        plan = self.explain(call)
        self.paths.append(plan.path)
        require(plan.launches, f"{plan.op} launches no kernel")
        outputs: calls.Outputs
        if self.on_gpu:
            with self.kernels(), _new_memory_as_nan():
                outputs, extra = machine.with_extra_memory(call.run)
            extra -= call.dropped_bytes
            require(
                extra <= plan.workspace_bytes,
                f"{plan.op} took {extra} bytes beyond its outputs, but plans for {plan.workspace_bytes}",
            )
        else:
            with self.kernels():
                outputs = call.run()
        self.accuracies.append(reference.confirmed_accuracy(call, outputs))
        return outputs


@contextmanager
def _new_memory_as_nan() -> Iterator[None]:
    """Makes an unwritten element show, as it does on the emulator. torch does that in deterministic mode."""
    was_on = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=only_warned)
