"""Derivatives that are written in Python."""

from collections.abc import Callable
from typing import Any

import torch
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd.forward_ad import _set_fwd_grad_enabled
from torch.autograd.function import _SingleLevelFunction


def register_derivative(op: Any, backward: Callable[..., Any], setup_context: Callable[..., None]) -> None:
    """As `torch.library.register_autograd`, which fails under torch.func and for an op that writes.

    torch.func calls an autograd kernel once for each level of `grad`, so the function serves one level. The
    op's C++ shortcut has seen to it that an input needs a gradient.
    """

    def forward(*arguments: Any) -> Any:
        # The levels below have graphs of their own to record.
        with torch.enable_grad(), _set_fwd_grad_enabled(True), torch._C._AutoDispatchBelowAutograd():
            return op(*arguments)

    methods = {"forward": forward, "setup_context": setup_context, "backward": backward}
    methods["_compiled_autograd_key"] = torch.autograd.Function._compiled_autograd_key
    function: Any = type(
        op._opname, (_SingleLevelFunction,), {name: staticmethod(each) for name, each in methods.items()}
    )

    def kernel(*arguments: Any) -> Any:
        with enable_single_level_autograd_function():
            return function.apply(*arguments)

    torch.library.impl(op.name(), "Autograd", kernel)
