"""The patch under torch.compile.

Dynamo puts torch's function in its graph unread, and the dispatcher's choice shows in neither its guards nor
the keys of its caches. So when dynamo runs a node on fake tensors and the call reaches the dispatcher, we add
a guard on the routing, and write the routing into the node. Later stages follow the graph alone.
"""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from hipattn import _C
from hipattn._compat import dynamo
from hipattn._integrations.patch import guarded_state
from hipattn._ops.common.kernel_path import PathMode

_functions: dict[str, Callable[..., Any]] = {}  # by name, since a node's argument can't be a function
_depths: WeakKeyDictionary[Any, int] = WeakKeyDictionary()  # of `with patch()`, in each trace


def routing_of_traced_call() -> int | None:
    """Called by csrc/torch/patch/module.cpp. None outside torch.compile."""
    if dynamo.compilation() is None:
        return None
    node = dynamo.current_node()
    if node is None or node.op != "call_function":
        return _C.UNCOUNTED
    routing = dynamo.read_guarded(guarded_state, "routing")
    if _depths.get(dynamo.tracer()):
        routing |= _C.PATCHED | (_C.EMULATING if dynamo.read_guarded(guarded_state, "emulating") else 0)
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


@dynamo.assume_constant_result
def nest_traced_patch(step: int) -> bool:
    """Dynamo runs this as it meets the start or the end of a `with patch()`."""
    _depths[dynamo.tracer()] = _depths.get(dynamo.tracer(), 0) + step
    return True


def _name_of(function: Any) -> str:
    name = str(getattr(function, "__name__", function))
    while _functions.setdefault(name, function) != function:
        name += "'"
    return name


def _forced_path() -> str | None:
    """The innermost `kernel_path` wins. Its function mode is the first that dynamo has entered."""
    mode = dynamo.outermost_class_running(PathMode.__torch_function__)
    return None if mode is None else str(mode.path)
