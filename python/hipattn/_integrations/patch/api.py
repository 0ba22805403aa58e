"""`patch`, its report, and hipattn as one of torch's flash attention implementations.

Both only set a switch. The kernels that read it are in csrc/torch/patch/module.cpp.
"""

import threading
from collections import Counter
from dataclasses import dataclass

import torch

from hipattn import _C
from hipattn._compat import dynamo
from hipattn._integrations.patch import tracing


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

    @dynamo.disable
    def enable(self) -> "Patch":
        """Starts sending calls to hipattn, in all threads. Enabling twice is the same as once."""
        with _lock:
            self._nest(0 if self in _enabled else 1)
        return self

    @dynamo.disable
    def disable(self) -> None:
        """Undoes `enable`. torch runs every call once no patch is enabled."""
        with _lock:
            self._nest(-_enabled[self])

    @dynamo.disable
    def report(self) -> PatchReport:
        """The calls made while this patch was enabled."""
        with _lock:
            _collect_calls()
            calls = sorted(self._calls.items(), key=lambda call: call[0][0])
        return PatchReport(
            {name: count for (name, reason), count in calls if reason is None},
            {(name, reason): count for (name, reason), count in calls if reason is not None},
        )

    # Dynamo may follow a `with` as part of the function that holds it. Where that function runs eagerly, as
    # it does if the block has a graph break, tracing these alone would leave the patch half entered.
    @dynamo.only_inline
    def __enter__(self) -> "Patch":
        self._nest(1)
        return self

    @dynamo.only_inline
    def __exit__(self, *exception: object) -> None:
        self._nest(-1)

    @dynamo.only_inline
    def _nest(self, step: int) -> None:
        if torch.compiler.is_dynamo_compiling():
            tracing.nest_traced_patch(step)
            return
        with _lock:
            _collect_calls()
            _enabled[self] += step
            if _enabled[self] <= 0:
                del _enabled[self]
            _switch()


class _FlashImplementation:
    """What `torch.nn.attention.activate_flash_attention_impl("hipattn")` makes, and removes again."""

    def __init__(self) -> None:
        with _lock:
            _activated.add(self)
            _switch()

    def remove(self) -> None:
        with _lock:
            _activated.discard(self)
            _switch()


_lock = threading.RLock()
_enabled: Counter[Patch] = Counter()  # how many times each has been entered
_activated: set[_FlashImplementation] = set()


def _switch() -> None:
    _C.switch_routing((_C.PATCHED if _enabled else 0) | (_C.AS_FLASH if _activated else 0))


def _collect_calls() -> None:
    """Gives the calls made since the last time to each enabled patch."""
    for name, reason, count in _C.take_call_counts():
        for each in _enabled:
            each._calls[name, reason] = each._calls.get((name, reason), 0) + count


def patch() -> Patch:
    """Sends `F.scaled_dot_product_attention` and 1x1 `F.conv2d` to hipattn.

    Use the result in a `with`, or call its `enable()` and `disable()`. Its `report()` lists the calls that
    were taken, and those left to torch with the reason.
    """
    return Patch()


if hasattr(torch.nn.attention, "register_flash_attention_impl"):  # from torch 2.10
    torch.nn.attention.register_flash_attention_impl("hipattn", register_fn=_FlashImplementation)
