"""Judges a call so that a fault in torch's own float64 on the GPU is not taken for one of the kernels."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hipattn._cli import calls, tasks
from hipattn._compat.internals import tree_map_only
from hipattn._testing.accuracy import largest_error

_REFERENCE = tasks.Phase("torch's reference")
_FIRST_REFERENCE = _REFERENCE._replace(is_optional=True)
_CPU_REFERENCE = tasks.Phase("torch's reference on the CPU")
_MOST_DISAGREEMENT = 0.01  # between two float64 results, as a share of the limit


def accuracy(call: calls.Call, outputs: calls.Outputs) -> calls.Accuracy:
    with tasks.in_phase(_REFERENCE):
        _require_usable(call.expected)
    return _compare(call, outputs)


def confirmed_accuracy(call: calls.Call, outputs: calls.Outputs) -> calls.Accuracy:
    """Where the GPU's reference fails, or differs from the CPU's, the task starts again with the CPU's."""
    if not _is_on_gpu(outputs):
        return accuracy(call, outputs)
    if tasks.failure_of(_FIRST_REFERENCE):
        with _OnCpu():
            return accuracy(call, outputs)
    with tasks.in_phase(_FIRST_REFERENCE):
        _require_usable(call.expected)
    found = _compare(call, outputs)
    if found.complaint and _differs_from_cpu(call):
        with tasks.in_phase(_FIRST_REFERENCE):
            raise ArithmeticError("its float64 differs from the CPU's")
    return found


def notes() -> list[str]:
    failure = tasks.failure_of(_FIRST_REFERENCE)
    return [f"judged on the CPU, as torch's reference failed on the GPU: {failure}"] if failure else []


def _is_on_gpu(outputs: calls.Outputs) -> bool:
    return outputs[0].is_cuda


def _compare(call: calls.Call, outputs: calls.Outputs) -> calls.Accuracy:
    with tasks.in_phase(tasks.KERNELS):  # An output of the wrong shape raises here.
        return call.accuracy(outputs)


def _require_usable(expected: Sequence[calls.Expected]) -> None:
    if not all(each.limit < torch.inf and not each.value.isnan().any() for each in expected):
        raise ArithmeticError("its result has a NaN or a wrong infinity")


def _differs_from_cpu(call: calls.Call) -> bool:
    with tasks.in_phase(_CPU_REFERENCE), _OnCpu():
        return any(
            largest_error(first.value, second.value) > _MOST_DISAGREEMENT * second.limit
            for first, second in zip(call.expected, call.compute_expected(), strict=True)
        )


class _OnCpu(TorchFunctionMode):
    """Each of torch's functions gets CPU copies of its tensors."""

    def __init__(self) -> None:
        super().__init__()
        self._copies: dict[Tensor, Tensor] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(Tensor, self._moved, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _moved(self, value: Tensor) -> Tensor:
        if value.is_cpu:
            return value
        if value not in self._copies:
            self._copies[value] = value.detach().cpu()
        return self._copies[value]
