"""Runs a backward op on CPU tensors on the target that was emulated during its forward pass."""

from collections.abc import Callable
from typing import Any

import torch

from hipattn import _C, testing


def on_target_of_forward(run: Callable[..., Any], *arguments: Any) -> Any:
    """For `register_op`'s `around_cpu`. See csrc/torch/common/emulator_history.h."""
    target, current = _C.emulated_target_of_forward(), _C.emulated_device()
    if target == (current["target"] if current else None):
        return run(*arguments)
    with testing._running_on(target):
        if torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in arguments):
            _C.note_emulator(1)  # This call has just been given a node, for a second derivative.
        return run(*arguments)
