"""C++ state as a module attribute, which torch.compile reads again before it reuses a graph."""

from hipattn import _C


def __getattr__(name: str) -> bool:
    if name == "emulating":
        return _C.emulated_device() is not None
    raise AttributeError(name)
