"""The patch under torch.compile.

Dynamo puts torch's function in its graph unread, and the dispatcher's choice shows in neither its guards nor
the keys of its caches. So when dynamo runs a node on fake tensors and the call reaches the dispatcher, we add
a guard on the routing, and write the routing into the node. Later stages follow the graph alone.
"""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch._guards import CompileContext

from hipattn import _C
from hipattn._compat import guarded_state
from hipattn._ops.common import kernel_path

compilation = CompileContext.try_get

_functions: dict[str, Callable[..., Any]] = {}  # by name, since a node's argument can't be a function
_depths: WeakKeyDictionary[Any, int] = WeakKeyDictionary()  # of `with patch()`, in each trace


def routing_of_traced_call() -> int | None:
    """Called by csrc/torch/patch/module.cpp. None outside torch.compile."""
    if CompileContext.try_get() is None:
        return None
    node = torch._dynamo.utils.get_current_node()
    if node is None or node.op != "call_function":
        return _C.UNCOUNTED
    routing = _guarded("routing")
    if _depths.get(_tracer()):
        routing |= _C.PATCHED | (_C.EMULATING if _guarded("emulating") else 0)
    if routing and node.target is not call_routed:
        node.args = (_name_of(node.target), routing, _forced_path(), *node.args)
        node.target = call_routed
    return routing or _C.UNCOUNTED


def call_routed(function: str, routing: int, path: str | None, /, *args: Any, **kwargs: Any) -> Any:
    routing_before = _C.exchange_fixed_routing(routing | _C.UNCOUNTED)
    path_before = _C.exchange_path(path) if path else None
    try:
        return _functions[function](*args, **kwargs)
    finally:
        _C.exchange_fixed_routing(routing_before)
        if path_before:
            _C.exchange_path(path_before)


def nest_traced_patch(step: int) -> bool:
    """Dynamo runs this as it meets the start or the end of a `with patch()`."""
    _depths[_tracer()] = _depths.get(_tracer(), 0) + step
    return True


# As `torch.compiler.assume_constant_result`, which would import dynamo. That is slow.
vars(nest_traced_patch)["_dynamo_marked_constant"] = True


def _tracer() -> Any:
    return torch._dynamo.symbolic_convert.InstructionTranslator.current_tx()


def _guarded(name: str) -> int:
    source = torch._dynamo.source.AttrSource(_tracer().import_source(guarded_state.__name__), name)
    guards = torch._dynamo.guards
    guards.install_guard(source.make_guard(guards.GuardBuilder.CONSTANT_MATCH))
    value: int = getattr(guarded_state, name)
    return value


def _name_of(function: Any) -> str:
    name = str(getattr(function, "__name__", function))
    while _functions.setdefault(name, function) != function:
        name += "'"
    return name


def _forced_path() -> str | None:
    """Dynamo is inside the function mode of each `kernel_path`. It entered the innermost context's first."""
    path, frame = None, _tracer().output.current_tx
    while frame is not None:
        if frame.f_code is kernel_path._WritePath.__torch_function__.__code__:
            path = frame.symbolic_locals["self"].python_type().path
        frame = getattr(frame, "parent", None)
    return path
