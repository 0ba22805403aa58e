"""The kernels' check that what an op writes shares no memory, for the references."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from hipattn import _C


def require_own_memory(written: Mapping[str, Tensor], arguments: Mapping[str, Any]) -> None:
    """`arguments` may hold the written tensors too, and values that are no tensors."""

    def layouts(values: Mapping[str, Any]) -> list[Any]:
        return [
            (name, each.data_ptr(), each.element_size(), tuple(each.shape), each.stride())
            for name, each in values.items()
            if isinstance(each, Tensor) and each.numel() > 0
        ]

    read = {name: each for name, each in arguments.items() if name not in written}
    _C.require_own_memory(layouts(written), layouts(read))
