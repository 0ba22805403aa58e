"""For the tests that run whole models. They keep to few kernels, each of which the emulator must compile."""

import contextlib
import importlib
import importlib.util
import os

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

on_kernels = pytest.mark.parametrize("backend", ["gfx942", "gpu"], indirect=True)
emulated = pytest.mark.parametrize("backend", ["gfx942"], indirect=True)


def import_optional(name):
    """A package from requirements-dev.txt. `make test` sets the variable, and so never skips."""
    if importlib.util.find_spec(name) is None and not os.environ.get("HIPATTN_REQUIRE_PACKAGES"):
        pytest.skip(f"needs {name}", allow_module_level=True)
    return importlib.import_module(name)


@contextlib.contextmanager
def profiled_ops():
    """Yields a list, which afterwards has the name of each op that the profiler saw."""
    names = []
    with torch.autograd.profiler.profile(use_kineto=False) as profile:
        yield names
    names += [event.name for event in profile.function_events]


def runs_our_attention(function, *args, **kwargs):
    with profiled_ops() as ops:
        function(*args, **kwargs)
    return "hipattn::_flash_attn" in ops


class LargestTensor(TorchDispatchMode):
    """Records the most bytes that any op's output holds."""

    nbytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        if isinstance(out, torch.Tensor):
            self.nbytes = max(self.nbytes, out.untyped_storage().nbytes())
        return out


def output_and_gradients(module, x, **kwargs):
    x = x.detach().requires_grad_()
    out = module(x, **kwargs)
    weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
    return out, *torch.autograd.grad(out, [x, *module.parameters()], weights)


def assert_near(actual, expected, tolerance=1e-4):
    """Within a share of the largest element. The default is for float32 through several layers."""
    scale = expected.detach().abs().max().item()
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=tolerance * scale)


def assert_all_near(actual, expected):
    """A gradient that cancels to zero, as a key bias's does, is judged by the size of the others."""
    floor = max(each.detach().abs().max().item() for each in expected) * 1e-6
    for ours, theirs in zip(actual, expected, strict=True):
        atol = 1e-4 * theirs.detach().abs().max().item() + floor
        torch.testing.assert_close(ours.double(), theirs.double(), rtol=0, atol=atol)
