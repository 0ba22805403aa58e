"""C++ state as module attributes, which torch.compile reads again before it reuses a graph."""

from weakref import WeakKeyDictionary

from hipattn import _C
from hipattn._compat import dynamo

# A graph and its guard must agree, though another thread may switch the patch while it is compiled.
_routings: WeakKeyDictionary[object, int] = WeakKeyDictionary()


def __getattr__(name: str) -> int:
    if name == "emulating":
        return _C.emulated_device() is not None
    if name == "routing":
        routing, compiling = _C.routing_of_compiled_call(), dynamo.compilation()
        return routing if compiling is None else _routings.setdefault(compiling, routing)
    raise AttributeError(name)
