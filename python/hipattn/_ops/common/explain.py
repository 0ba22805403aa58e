"""`explain`: the function runs, but each op records its plan in place of launching it."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from hipattn import _C


class Launch(NamedTuple):
    kernel: str
    blocks: int
    threads: int
    lds_bytes: int


@dataclass(frozen=True)
class Explanation:
    """How a call would run. Print it, or read its fields."""

    op: str
    target: str
    """Such as "gfx942" or "sm_90", or "cpu" for the CPU reference."""
    path: str
    """One of "matrix", "scalar" and "rocwmma", or "aten" for the CPU reference.

    It is what was chosen, and so never "auto" or "portable".
    """
    launches: tuple[Launch, ...] = ()
    tiles: dict[str, int] = field(default_factory=dict)
    workspace_bytes: int = 0
    passed_over: dict[str, str] = field(default_factory=dict)
    """Each other path, with the reason that it was not taken."""
    later_calls: tuple["Explanation", ...] = ()
    """The other plans, each once, of a function that calls several ops."""
    unsupported: dict[str, str] = field(default_factory=dict)
    """The op's other kernels that can't take this call, each with a feature that it lacks."""

    @property
    def kernel(self) -> str | None:
        """The first kernel launched, or None for an empty call or the CPU reference."""
        return self.launches[0].kernel if self.launches else None

    def __str__(self) -> str:
        lines = [f"{self.op} on {self.target} takes the {self.path} path"]
        lines += [
            f"  kernel: {kernel}, {blocks} blocks of {threads} threads, {lds_bytes} bytes of LDS"
            for kernel, blocks, threads, lds_bytes in self.launches
        ] or ["  kernel: none"]
        if self.tiles:
            lines.append("  tiles: " + ", ".join(f"{name} {size}" for name, size in self.tiles.items()))
        if self.launches:
            lines.append(f"  workspace: {self.workspace_bytes} bytes")
        lines += [f"  not {path}: {reason}" for path, reason in self.passed_over.items()]
        lines += [f"  not {kernel}: it lacks {feature}" for kernel, feature in self.unsupported.items()]
        return "\n".join([*lines, *map(str, self.later_calls)])


class _Recording(threading.local):
    plans: list[dict[str, Any]] | None = None
    """The fields of an Explanation for each call so far, while this thread is in `explain`."""


recording = _Recording()


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """The kernel and tiles that `function(*args, **kwargs)` would use, and why no other path.

    The function is called, but hipattn's ops compute nothing and leave their outputs unwritten.
    """
    if recording.plans is not None:
        raise RuntimeError("hipattn.explain can't be called by a function that it is explaining")
    plans = recording.plans = []
    _C.record_plans_in(plans)
    try:
        # A backward pass would otherwise run in another thread, and launch.
        with torch.autograd.set_multithreading_enabled(False):
            function(*args, **kwargs)
    finally:
        _C.record_plans_in(None)
        recording.plans = None
    if not plans:
        raise ValueError(f"function must call one of hipattn's ops, but {function!r} called none")
    first, *later = map(_from_fields, {repr(plan): plan for plan in plans}.values())
    return replace(first, later_calls=tuple(later))


def _from_fields(fields: dict[str, Any]) -> Explanation:
    launches = tuple(Launch(*launch) for launch in fields.pop("launches", ()))
    tiles, unsupported = dict(fields.pop("tiles", ())), dict(fields.pop("unsupported", ()))
    return Explanation(launches=launches, tiles=tiles, unsupported=unsupported, **fields)
