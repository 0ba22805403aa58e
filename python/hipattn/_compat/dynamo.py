"""What `hipattn.patch` and the masks for transformers need of dynamo, torch.compile's tracer.

Importing dynamo takes seconds, so nothing here does. The functions that reach into it run while it traces.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch._C._dynamo import eval_frame
from torch._compile import _disable_dynamo
from torch._guards import CompileContext

Function = TypeVar("Function", bound=Callable[..., Any])

# As `torch.compiler.disable`, which would import dynamo.
disable = _disable_dynamo


def assume_constant_result(function: Function) -> Function:
    """As `torch.compiler.assume_constant_result`, which would import dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def mark_static_address(tensor: torch.Tensor) -> None:
    """Without it, a compiled function's own CUDA graphs would copy the tensor. It does import dynamo."""
    from torch._dynamo import mark_static_address

    mark_static_address(tensor)


def only_inline(function: Function) -> Function:
    """Dynamo may trace it as part of a caller, but never by itself. `disable` would forbid both."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def compilation() -> object | None:
    """Identifies the compilation in progress. `torch.compiler.is_compiling` is also true in other threads."""
    return CompileContext.try_get()


def tracer() -> Any:
    """Identifies one attempt at tracing a frame. A compilation may restart, and torch shows that nowhere."""
    return torch._dynamo.symbolic_convert.InstructionTranslator.current_tx()


def current_node() -> torch.fx.Node | None:
    """The node that dynamo is running on fake tensors. No public hook sees a graph before it is complete."""
    return torch._dynamo.utils.get_current_node()


def read_guarded(module: ModuleType, name: str) -> int:
    """Reads an attribute under a guard. Dynamo's public API adds guards only for code that it traces."""
    source = torch._dynamo.source.AttrSource(tracer().import_source(module.__name__), name)
    guards = torch._dynamo.guards
    guards.install_guard(source.make_guard(guards.GuardBuilder.CONSTANT_MATCH))
    value: int = getattr(module, name)
    return value


def outermost_class_running(method: Callable[..., Any]) -> Any:
    """The class of `self` in the outermost call of `method` that dynamo is inlining, or None.

    Dynamo takes a function mode off torch's stack while it inlines the mode, so only its frames show it.
    """
    found, frame = None, tracer().output.current_tx
    while frame is not None:
        if frame.f_code is method.__code__:
            found = frame.symbolic_locals["self"].python_type()
        frame = getattr(frame, "parent", None)
    return found
