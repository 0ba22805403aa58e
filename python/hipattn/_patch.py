"""`patch`, and its report.

A patch rebinds names. A torch function mode would cost host time in every torch call, and would miss other
threads, the inside of nn.MultiheadAttention, and what a checkpoint recomputes in backward.
"""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch._C._dynamo import eval_frame
from torch._compile import _disable_dynamo


@dataclass(frozen=True)
class PatchReport:
    """What a patch has seen. Print it, or read its fields. A compiled call counts when it is traced."""

    taken: dict[str, int]
    """Calls sent to hipattn, by function."""
    left: dict[tuple[str, str], int]
    """Calls left to torch, by function and reason."""

    def __str__(self) -> str:
        lines = [f"{count:6} taken  {name}" for name, count in self.taken.items()]
        lines += [f"{count:6} left   {name}: {reason}" for (name, reason), count in self.left.items()]
        return "\n".join(lines) or "no calls of scaled_dot_product_attention or conv2d"


class Patch:
    """What `hipattn.patch()` returns."""

    def __init__(self) -> None:
        # Not a Counter, which torch 2.7 can't make inside a compiled function.
        self._calls: dict[tuple[str, str | None], int] = {}

    def enable(self) -> "Patch":
        """Starts sending calls to hipattn, in all threads. Enabling twice is the same as once."""
        _enable(self)
        return self

    def disable(self) -> None:
        """Undoes `enable`. torch is as it was once no patch is enabled."""
        _disable(self)

    def report(self) -> PatchReport:
        """The calls made while this patch was enabled."""
        calls = sorted(dict(self._calls).items(), key=lambda call: call[0][0])
        return PatchReport(
            {name: count for (name, reason), count in calls if reason is None},
            {(name, reason): count for (name, reason), count in calls if reason is not None},
        )

    def __enter__(self) -> "Patch":
        self._hold()
        return self

    def __exit__(self, *exception: object) -> None:
        self._release()

    def _hold(self) -> None:
        from hipattn import _rebinding  # It imports dynamo, which is slow.

        if torch.compiler.is_dynamo_compiling():
            self._before = _rebinding.enter_traced()
            return
        with _lock:
            if not _enabled:
                _rebinding.install()
            _enabled[self] += 1

    def _release(self) -> None:
        from hipattn import _rebinding

        if torch.compiler.is_dynamo_compiling():
            _rebinding.exit_traced(self._before)
            return
        with _lock:
            if _enabled[self] > 1:
                _enabled[self] -= 1
            elif _enabled.pop(self, None) and not _enabled:
                _rebinding.uninstall()


_lock = threading.RLock()
_enabled: Counter[Patch] = Counter()  # how many times each has been entered


@_disable_dynamo
def _enable(patch: Patch) -> None:
    with _lock:
        if patch not in _enabled:
            patch._hold()


@_disable_dynamo
def _disable(patch: Patch) -> None:
    with _lock:
        while patch in _enabled:
            patch._release()


# Dynamo may follow a `with` as part of the function that holds it. Where that function runs eagerly, as it
# does if the block has a graph break, dynamo must not trace these alone: the patch would be half entered.
for _method in (Patch.__enter__, Patch.__exit__, Patch._hold, Patch._release):
    _skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(_method.__code__, eval_frame._FrameExecStrategy(_skip, _skip))


def patch() -> Patch:
    """Sends `F.scaled_dot_product_attention` and 1x1 `F.conv2d` to hipattn.

    Use the result in a `with`, or call its `enable()` and `disable()`. Its `report()` lists the calls that
    were taken, and those left to torch with the reason.
    """
    return Patch()


def enabled_patches() -> list[Patch]:
    return list(_enabled)


@contextmanager
def holding(patches: list[Patch]) -> Iterator[None]:
    for each in patches:
        each._hold()
    try:
        yield
    finally:
        for each in patches:
            each._release()


def count_call(name: str, reason: str | None) -> None:
    with _lock:
        for each in _enabled:
            each._calls[name, reason] = each._calls.get((name, reason), 0) + 1
