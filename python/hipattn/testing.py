"""Runs AMD kernels on the CPU, to test code that uses hipattn where there is no AMD GPU."""

from contextlib import AbstractContextManager

from hipattn import _C
from hipattn._ops.common.emulation import running_on

__all__ = ["emulate", "emulated_targets"]


def emulated_targets() -> list[str]:
    """The targets that `emulate` accepts."""
    return _C.emulated_targets()


def emulate(target: str) -> AbstractContextManager[None]:
    """Within the context, this thread's CPU tensors run the kernel source of `target`, such as "gfx942".

    Each kernel is compiled with g++ when first used, and cached. Functions from torch.compile follow the
    context in which they are called.
    """
    if target not in (targets := emulated_targets()):
        raise ValueError(f"target must be one of {', '.join(targets)}, but is {target!r}")
    return running_on(target)
