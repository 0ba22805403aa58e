"""Which target this thread emulates. A backward op takes the one that its forward pass had."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch

from hipattn import _C


@contextmanager
def running_on(target: str | None) -> Iterator[None]:
    """With None, CPU tensors run the PyTorch reference."""
    previous = _C.emulated_device()
    _C.set_emulator(target, source_root())
    try:
        yield
    finally:
        _C.set_emulator(previous["target"] if previous else None, source_root())


@cache
def source_root() -> str:
    package = Path(__file__).resolve().parents[2]
    installed, in_place = package / "_csrc", package.parent.parent / "csrc"
    for root in (installed, in_place):
        if (root / "include" / "hipattn").is_dir():
            return str(root)
    raise RuntimeError(f"the emulator needs hipattn's kernel sources, but {installed} is missing: reinstall")


def on_target_of_forward(run: Callable[..., Any], *arguments: Any) -> Any:
    """For `register_op`'s `around_cpu`. See csrc/torch/common/emulator_history.h."""
    target, current = _C.emulated_target_of_forward(), _C.emulated_device()
    if target == (current["target"] if current else None):
        return run(*arguments)
    with running_on(target):
        if torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in arguments):
            _C.note_emulator(1)  # This call has just been given a node, for a second derivative.
        return run(*arguments)
