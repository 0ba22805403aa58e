"""Runs AMD kernels on the CPU, to test code that uses hipattn where there is no AMD GPU."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from pathlib import Path

from hipattn import _C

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
    return _running_on(target)


@contextmanager
def _running_on(target: str | None) -> Iterator[None]:
    """With None, CPU tensors run the PyTorch reference."""
    previous = _C.emulated_device()
    _C.set_emulator(target, _source_root())
    try:
        yield
    finally:
        _C.set_emulator(previous["target"] if previous else None, _source_root())


@cache
def _source_root() -> str:
    package = Path(__file__).resolve().parent
    installed, in_place = package / "_csrc", package.parent.parent / "csrc"
    for root in (installed, in_place):
        if (root / "include" / "hipattn").is_dir():
            return str(root)
    raise RuntimeError(f"the emulator needs hipattn's kernel sources, but {installed} is missing: reinstall")
