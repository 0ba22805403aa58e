"""What every op's cases share: where they run, and how their results are judged."""

import contextlib
import functools
import math
from dataclasses import dataclass, field
from typing import NamedTuple
from unittest import mock

import torch

import hipattn
from hipattn import _C
from hipattn._testing import accuracy
from tests.contracts.properties.memory import Arena, Layout, bits
from tests.contracts.properties.record import Record
from tests.contracts.properties.values import Values

GRADIENT_SLACK = 1e-3

# The limits compare the largest errors of two computations. Where a result has few independent roundings,
# either can be small by luck: of two equally accurate ways to compute one number, the first has over twice
# the error of the second 3 times in 10. So a case that misses a limit is drawn again with other values, and
# the same limit must hold over all the draws, as if they were one batch. A less accurate kernel still fails.
# Every second draw repeats no row: equal rows round alike, so torch's errors in them can cancel exactly.
_DRAWS = (1, 8, 64)
_BEYOND_LUCK = 30  # times the limit, over several draws


class Error(NamedTuple):
    size: float
    limit: float

    @property
    def share(self):
        return 0.0 if self.size == 0 else self.size / self.limit if self.limit else math.inf


class Inaccurate(AssertionError):
    """A result is finite, but past its limit."""


def beside_torch(actual, exact, baseline, slack=0.0):
    """The rule of docs/reference/accuracy.md."""
    return Error(accuracy.largest_error(actual, exact), 2 * accuracy.torch_error(baseline, exact) + slack)


def assert_same_bits(name, actual, expected, message):
    assert torch.equal(bits(actual), bits(expected)), f"{name} {message}"


@dataclass(frozen=True, kw_only=True, repr=False)
class Case(Record):
    """An op's subclass defines `fill(values)`, `run(tensors)` and `errors(tensors, results)`."""

    target: str
    """An emulated target, "gpu" or "cpu"."""
    compute_units: int = 0
    """The emulated compute units, or 0 for the target's own."""
    path: str = "auto"
    dtype: torch.dtype = torch.float16
    seed: int = 0
    layouts: dict = field(default_factory=dict)
    output_side: str = "end"
    dirt: str = "nan"
    """What lies in padding and unused slots."""
    repeats_dense: bool = False
    """A second run, on dense copies without dirt, must give the same bits."""

    written = ()
    """The inputs that the op may change. They count as results."""
    summed_in_any_order = ()
    """The results whose last bits may depend on the strides."""

    @property
    def device(self):
        return (
            torch.device("cuda", torch.cuda.current_device()) if self.target == "gpu" else torch.device("cpu")
        )

    def check(self, kernels=None):
        """Returns how many draws it took. The names of the kernels that ran are added to `kernels`."""
        worst = {}
        for draws in range(1, _DRAWS[-1] + 1):
            for name, error in self._try(draws - 1, kernels if draws == 1 else None).items():
                assert math.isfinite(error.size), f"{name} has a wrong NaN or infinity, or was not written"
                assert math.isfinite(error.limit), f"torch's own {name} is not finite, and bounds nothing"
                worst[name] = Error(*map(max, error, worst.get(name, error)))
            name, error = max(worst.items(), key=lambda item: item[1].share, default=("", Error(0, 0)))
            if draws in _DRAWS and error.share <= 1:
                return draws
            if draws in _DRAWS[1:] and error.share > _BEYOND_LUCK:
                break
        raise Inaccurate(
            f"{name} has {error.share:.3g} times its limit of {error.limit:.3g} in {draws} draws"
        )

    def draw_values(self, draw=0):
        values = Values(self.seed, draw, self.device, self.layouts)
        self.fill(values)
        return values

    def layout_of(self, name):
        return self.layouts.get(name, Layout())

    @contextlib.contextmanager
    def on_target(self):
        with contextlib.ExitStack() as contexts:
            if self.target not in ("gpu", "cpu"):
                # A backward pass sets the emulator again.
                with_units = functools.partial(_C.set_emulator, compute_units=self.compute_units)
                contexts.enter_context(mock.patch.object(_C, "set_emulator", with_units))
                contexts.enter_context(hipattn.testing.emulate(self.target))
            if self.path != "auto":
                contexts.enter_context(hipattn.kernel_path(self.path))
            yield

    def _try(self, draw, kernels):
        values = self.draw_values(draw)
        results = self._run_guarded(values, kernels)
        if self.repeats_dense:
            with self.on_target():
                again = self.run(dense_copies(values.tensors))
            for name in again.keys() - set(self.summed_in_any_order):
                assert_same_bits(
                    name, results[name], again[name], "differs from the result of dense, clean inputs"
                )
        return self.errors(dense_copies(values.tensors), results)

    def _run_guarded(self, values, kernels):
        arena = Arena(self.device, self.output_side)
        given = {name: values.soiled(name, float(self.dirt)) for name in values.tensors}
        placed = {name: arena.place(name, tensor, self.layout_of(name)) for name, tensor in given.items()}
        with self.on_target():
            if kernels is not None:
                plan = hipattn.explain(self.run, placed)
                kernels.update(
                    launch.kernel for each in (plan, *plan.later_calls) for launch in each.launches
                )
            guard = contextlib.nullcontext() if self.target == "cpu" else arena.guarding_outputs()
            # Backward stays in this thread, for which the GPU's driver has a context.
            with guard, torch.autograd.set_multithreading_enabled(False):
                results = self.run(placed)
        results = dense_copies(results)
        for name, tensor in placed.items():
            if name in self.written:
                # The reference saw no dirt.
                kept = bits(tensor) == bits(given[name])
                results[name] = torch.where(kept, bits(values.tensors[name]), bits(tensor)).view(tensor.dtype)
            else:
                assert_same_bits(name, tensor, given[name], "was changed")
        arena.close()
        return results


def dense_copies(tensors):
    return {
        name: bits(tensor.detach()).clone(memory_format=torch.contiguous_format).view(tensor.dtype)
        for name, tensor in tensors.items()
    }


def with_gradients(function, tensors, wanted):
    """The outputs of `function(tensors)`, and "d" + name for the wanted inputs, given "grad_" + output."""
    leaves = {
        name: tensors[name].detach().requires_grad_()
        for name in wanted
        if name in tensors and tensors[name].is_floating_point()
    }
    outputs = function({**tensors, **leaves})
    pairs = [
        (output, tensors[f"grad_{name}"].to(output.dtype))
        for name, output in outputs.items()
        if output.requires_grad and f"grad_{name}" in tensors
    ]
    if pairs:
        used, incoming = zip(*pairs, strict=True)
        grads = torch.autograd.grad(used, list(leaves.values()), incoming, materialize_grads=True)
    else:
        grads = map(torch.zeros_like, leaves.values())
    outputs.update((f"d{name}", grad) for name, grad in zip(leaves, grads, strict=True))
    return {name: output.detach() for name, output in outputs.items()}


def widened(tensors, dtype):
    """fp8 codes stay."""
    return {
        name: x.to(torch.promote_types(x.dtype, dtype)) if x.is_floating_point() and x.itemsize > 1 else x
        for name, x in tensors.items()
    }
