"""`kernel_path`.

An eager op reads the path from the C++ thread state. torch.compile can't see that: it would neither guard on
it nor key its caches by it. So the context also holds a torch function mode, which writes the path into each
call of a public op. Dynamo traces and guards such modes, and the path becomes a constant of the graph.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, ClassVar

import torch
from torch.overrides import TorchFunctionMode

from hipattn import _C
from hipattn._compat.internals import ops_that_take

_public_ops = [each for op in ops_that_take("_path") for each in (op, op.default)]


class PathMode(TorchFunctionMode):
    path: ClassVar[str]

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        # The innermost context comes first, and wins.
        if func in _public_ops and kwargs.get("_path") is None:
            kwargs = {**kwargs, "_path": self.path}
        return func(*args, **kwargs)


# A class for each path, because dynamo's guard on the stack of modes compares types.
_MODES = {
    path: type(f"_Write{path.title()}", (PathMode,), {"path": path})
    for path in ("auto", "portable", "matrix", "scalar", "rocwmma")
}


def kernel_path(path: str) -> AbstractContextManager[Any]:
    """Within the context, this thread's ops take `path`, or raise RuntimeError with the reason they can't.

    `path` is "auto", "portable", "matrix", "scalar" or "rocwmma". "portable" takes the bodies that AMD GPUs
    run, on any GPU, and refuses no call. Contexts nest, and may stand outside or inside a function that
    torch.compile traces.
    """
    if path not in _MODES:
        raise ValueError(f"path must be 'auto', 'portable', 'matrix', 'scalar' or 'rocwmma', but is {path!r}")
    if torch.compiler.is_dynamo_compiling():
        mode: AbstractContextManager[Any] = _MODES[path]()
        return mode
    return _forced(path)


@contextmanager
def _forced(path: str) -> Iterator[None]:
    previous = _C.exchange_path(path)
    try:
        with _MODES[path]():
            yield
    finally:
        _C.exchange_path(previous)
